"""One warm interpreter for all evaluators of a test process, since each takes seconds to import torch.

It is this file, whose judges spend no time on making a figure precise: no test asserts one. A command in a process of
its own has the product's interpreter, and so does a test that changes what the interpreter would inherit.
"""

import gc
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from kernelagent.sandbox.devices import gpus
from kernelagent.sandbox.isolation.processes import warm

HASTE = {
    # They still take the fewest rounds that a verdict needs, and check each.
    "judge.timing.rounds.SECONDS_ON_A_CPU": 0.01,
    "judge.timing.rounds.SECONDS_ON_A_GPU": 0.01,
    "judge.timing.baselines._SECONDS": 0.01,
    "harness.hardware.largest_cpu_cache": lambda: 1 << 20,
}
ON_SHARED_CORES = {
    # With more processes than cores, a turn waits some milliseconds for one, which passes for work that was hidden.
    "judge.timing.estimates.SLACK_MS": 20,
}


class Shared(warm.Server):
    module = "shared_server"

    def _start(self):
        path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        with mock.patch.dict(os.environ, PYTHONPATH=":".join(path)):
            super()._start()

    def close(self):
        pass


@contextmanager
def sharing_servers():
    real, is_the_products, path, servers = warm.Server, gpus._is_ours, os.environ.get("PYTHONPATH"), {}
    usual = [warm._environment(uuid) for uuid in [None, *(gpu.uuid for gpu in gpus.list_gpus())]]

    def server_for(environment):
        if environment not in usual or os.environ.get("PYTHONPATH") != path:
            return real(environment)
        if (gpu := environment["CUDA_VISIBLE_DEVICES"]) not in servers:
            servers[gpu] = Shared(environment)
        return servers[gpu]

    def is_ours(pid):
        return is_the_products(pid) or Shared.module.encode() in gpus._read(f"/proc/{pid}/cmdline")

    with mock.patch.object(warm, "Server", server_for), mock.patch.object(gpus, "_is_ours", is_ours):
        yield
    for each in servers.values():
        real.close(each)


if __name__ == "__main__":
    from kernelagent.sandbox.isolation.processes import interpreter, preloading, server

    gc.disable()  # Until the server has imported the rest.
    preloading._import(["kernelagent.sandbox.judge.serve"])  # So that only the flush takes the cache for a small one.
    if not os.environ["CUDA_VISIBLE_DEVICES"]:
        HASTE |= ON_SHARED_CORES
        preloading._import(["torch._dynamo"])  # Each judge that compiles would, and each process that loads an export.
    for name, value in HASTE.items():
        mock.patch(f"kernelagent.sandbox.{name}", value).start()
    interpreter.serve_main(server.serve)
