"""The warm interpreter: imports torch once, then forks a supervisor for each request. It never touches the GPU."""

import gc
import importlib
import os
import signal
import warnings
from contextlib import suppress
from unittest import mock

from kernelagent.sandbox.isolation.processes.channel import Channel
from kernelagent.sandbox.isolation.processes.interpreter import serve_main
from kernelagent.sandbox.isolation.processes.messages import Ready, Spawn
from kernelagent.sandbox.isolation.processes.preloading import preload
from kernelagent.sandbox.isolation.processes.supervisor import fork, supervise

_PRELOADED = ["torch", "kernelagent.sandbox.isolation.confinement.paths"]


def serve(channel: Channel) -> None:
    gc.disable()  # Collections would take a tenth of the imports' time, and find little.
    try:
        for module in _PRELOADED:
            importlib.import_module(module)
        # It asks whether there is a GPU. To answer for a MIG slice torch starts CUDA, which a fork does not survive.
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            importlib.import_module("torch.utils.cpp_extension")
    except (ImportError, OSError) as error:
        channel.send(Ready(error=str(error)))
        return
    # The children's collectors would otherwise touch, and so copy, every page of torch's objects.
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    warnings.filterwarnings("ignore", message=".*use of fork.*")
    channel.send(Ready())
    while True:
        _fork_supervisor(channel)


def _fork_supervisor(channel: Channel) -> None:
    request = channel.receive(Spawn)
    fds = channel.receive_fds(3)
    preload(request.preload)
    # Imported here so that it is paid for once; if it fails, it fails again in the child, which reports it.
    with suppress(ImportError):
        importlib.import_module(request.entry.partition(":")[0])
    fork(lambda: supervise(request, *fds), close=[channel.fileno()])
    for fd in fds:
        os.close(fd)


if __name__ == "__main__":
    serve_main(serve)
