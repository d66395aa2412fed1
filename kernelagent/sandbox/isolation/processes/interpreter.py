"""Starts one of kernelagent's modules in a new interpreter, with a channel to it."""

import fcntl
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed


def start_interpreter(
    module: str, variables: dict[str, str], output: IO[bytes] | int = subprocess.DEVNULL
) -> tuple[subprocess.Popen[bytes], Channel]:
    """The module calls `serve_main`. It inherits no variable, so that no key ever enters its memory."""
    path = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
    if (home := Path(__file__).parents[4]).name not in ("site-packages", "dist-packages"):
        path.append(home)
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-Pm", module, str(theirs.fileno())],
            env=variables | {"PYTHONPATH": ":".join(map(str, path))},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            cwd="/",
        )
    return process, Channel(ours)


def serve_main(serve: Callable[[Channel], None]) -> NoReturn:
    # Standard input is a pipe from the main process. Its closing raises SIGIO, even in the midst of an import.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    with suppress(ChannelClosed):
        serve(Channel.from_fd(int(sys.argv[1])))
    os._exit(0)


def tail(output: int) -> str:
    """The end of what a process printed to this file."""
    return os.pread(output, 2000, max(0, os.fstat(output).st_size - 2000)).decode(errors="replace").strip()
