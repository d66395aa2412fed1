"""The command line. `commands` declares it, and imports nothing slow."""

import io
import os
import signal
import sys
from typing import NoReturn

from kernelagent.cli.commands import app
from kernelagent.cli.endings import ending


def main() -> NoReturn:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # These end the work as Ctrl-C does, so that no process is left behind. One that `nohup` ignores stays ignored.
    for name in ("SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        with ending():
            app(prog_name="kernelagent")
    finally:
        _flush()
    sys.exit(0)


def _flush() -> None:
    """Output that can't be written has been reported by now. Python would fail over it again as it exits."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
