"""One warm interpreter for all evaluators of a test process, since each takes seconds to import torch.

On the CPU it is this file, whose judges spend no time on making a figure precise: no test asserts one. A command in a
process of its own has the product's interpreter, and so does a test that changes what the interpreter would inherit.
"""

import gc
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from kernelagent.sandbox.devices.gpus import list_gpus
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
    real, path, servers = warm.Server, os.environ.get("PYTHONPATH"), {}
    usual = [warm._environment(uuid) for uuid in [None, *(gpu.uuid for gpu in list_gpus())]]

    def server_for(environment):
        if environment not in usual or os.environ.get("PYTHONPATH") != path:
            return real(environment)
        if (gpu := environment["CUDA_VISIBLE_DEVICES"]) not in servers:
            servers[gpu] = (Shared if gpu else Hasty)(environment)
        return servers[gpu]

    with mock.patch.object(warm, "Server", server_for):
        yield
    for each in servers.values():
        real.close(each)


if __name__ == "__main__":
    from kernelagent.sandbox.isolation.processes import preloading, server

    gc.disable()  # Until the server has imported the rest.
    # Each judge that compiles would import it, and each process that loads an export.
    preloading._import(["kernelagent.sandbox.judge.serve", "torch._dynamo"])
    for name, value in HASTE.items():
        mock.patch(f"kernelagent.sandbox.{name}", value).start()
    server.main()
