"""One warm interpreter for all evaluators of a test process, since each takes seconds to import torch.

A test that changes what the interpreter would inherit gets one of its own.
"""

import os
from contextlib import contextmanager
from unittest import mock

from kernelagent.sandbox.devices.gpus import list_gpus
from kernelagent.sandbox.isolation.processes import warm


class Shared(warm.Server):
    def close(self):
        pass


@contextmanager
def sharing_servers():
    real, path, servers = warm.Server, os.environ["PYTHONPATH"], {}
    usual = [warm._environment(uuid) for uuid in [None, *(gpu.uuid for gpu in list_gpus())]]

    def server_for(environment):
        if environment not in usual or os.environ.get("PYTHONPATH") != path:
            return real(environment)
        if (gpu := environment["CUDA_VISIBLE_DEVICES"]) not in servers:
            # Each judge that compiles would import it, and each process that loads an export.
            servers[gpu] = Shared(environment | ({} if gpu else {"ALSO_IMPORT": "torch._dynamo"}))
        return servers[gpu]

    with mock.patch.object(warm, "Server", server_for):
        yield
    for server in servers.values():
        real.close(server)
