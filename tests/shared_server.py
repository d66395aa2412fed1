"""One warm interpreter for all evaluators of a test process, since each takes seconds to import torch.

On the CPU it is this file, whose judges spend no time on making a figure precise: no test asserts one. A command in a
process of its own has the product's interpreter, and so does a test that changes what the interpreter would inherit.
"""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from kernelagent.sandbox.isolation.processes import warm

HASTE = {
    # They still take the fewest rounds that a verdict needs, and check each.
    "judge.timing.rounds.SECONDS_ON_A_CPU": 0.01,
    "judge.timing.baselines._SECONDS": 0.01,
    "harness.hardware.largest_cpu_cache": lambda: 1 << 20,
    # With more processes than cores, a turn waits some milliseconds for one, which passes for work that was hidden.
    "judge.timing.estimates.SLACK_MS": 20,
}


class Shared(warm.Server):
    def close(self):
        pass


class Hasty(Shared):
    module = "shared_server"

    def _start(self):
        with mock.patch.dict(os.environ, PYTHONPATH=f"{Path(__file__).parent}:{os.environ.get('PYTHONPATH', '')}"):
            super()._start()


@contextmanager
def sharing_servers():
    real, usual, path, servers = warm.Server, warm._environment(None), os.environ.get("PYTHONPATH"), {}

    def server_for(environment):
        gpu = environment["CUDA_VISIBLE_DEVICES"]
        if environment != usual | {"CUDA_VISIBLE_DEVICES": gpu} or os.environ.get("PYTHONPATH") != path:
            return real(environment)
        if gpu not in servers:
            servers[gpu] = (Shared if gpu else Hasty)(environment)
        return servers[gpu]

    with mock.patch.object(warm, "Server", server_for):
        yield
    for each in servers.values():
        real.close(each)


if __name__ == "__main__":
    from kernelagent.sandbox.isolation.processes import preloading, server

    # Each judge that compiles would import it, and each process that loads an export.
    preloading._import(["kernelagent.sandbox.judge.serve", "torch._inductor.compile_fx"])
    for name, value in HASTE.items():
        mock.patch(f"kernelagent.sandbox.{name}", value).start()
    server.main()
