"""Starts one of kernelagent's modules in a new interpreter, with a channel to it."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import IO

from kernelagent.sandbox.isolation.processes.channel import Channel


def start_interpreter(
    module: str, variables: dict[str, str], output: IO[bytes] | int = subprocess.DEVNULL
) -> tuple[subprocess.Popen[bytes], Channel]:
    """Its argument is its end of the channel, and its standard input closes when this process dies.

    It inherits no variable, so that no key ever enters its memory.
    """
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
