"""On the tests' PYTHONPATH. Their judges spend no time on making a figure precise, since no test asserts one."""

import os
import sys

ANYWHERE = {
    # They still take the fewest rounds that a verdict needs, and check each.
    "judge.timing.rounds.SECONDS_ON_A_CPU": 0.01,
    "judge.timing.rounds.SECONDS_ON_A_GPU": 0.01,
    "judge.timing.baselines._SECONDS": 0.01,
    "harness.hardware.largest_cpu_cache": lambda: 1 << 20,
}
ON_THE_CPU = {
    # With more processes than cores, a turn waits some milliseconds for one, which passes for work that was hidden.
    "judge.timing.estimates.SLACK_MS": 20,
}

if "kernelagent.sandbox.isolation.processes.server" in sys.orig_argv:
    import gc
    from unittest import mock

    gc.disable()  # Until the server has imported the rest.
    from kernelagent.sandbox.isolation.processes import preloading

    # First, so that only the flush takes the cache for a small one.
    preloading._import(["kernelagent.sandbox.judge.serve", *os.environ.pop("ALSO_IMPORT", "").split()])
    for name, value in (ANYWHERE | ({} if os.environ["CUDA_VISIBLE_DEVICES"] else ON_THE_CPU)).items():
        mock.patch(f"kernelagent.sandbox.{name}", value).start()
