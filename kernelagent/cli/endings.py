"""Turns each way that a command can fail into a message and an exit status."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from kernelagent.errors import KernelAgentError, MachineError

INTERRUPTED = 130


@contextmanager
def ending() -> Iterator[None]:
    try:
        yield
    except KernelAgentError as error:
        _fail(f"Error: {error}", error, error.exit_code)
    except KeyboardInterrupt as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _fail("Interrupted.", error, INTERRUPTED)
    except OSError as error:
        _fail(f"Error: the system refused an operation: {error}.", error, MachineError.exit_code)


def _fail(message: str, error: BaseException, status: int) -> NoReturn:
    from kernelagent.runs.wording import printable

    with suppress(OSError):
        print(printable("\n".join([message, *getattr(error, "__notes__", [])])), file=sys.stderr, flush=True)
    sys.exit(status)
