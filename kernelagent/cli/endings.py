"""Turns each way that a command can end into a message and an exit status."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from kernelagent.errors import KernelAgentError, MachineError

if TYPE_CHECKING:
    from kernelagent.agent.options import Author, Target
    from kernelagent.cli.terminal.progress import Progress
    from kernelagent.runs.record import Run
    from kernelagent.schema.verdict import Verdict

WAITING = 3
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


def require_linux() -> None:
    if sys.platform != "linux":
        raise MachineError("Candidates can be run on Linux only. On Windows use WSL 2; on a Mac, a Linux machine.")


def stored(name: str) -> tuple[Path, bool]:
    """The folder of what is to be run again, and whether that is a batch."""
    require_linux()
    from kernelagent.runs.batch.store import is_batch
    from kernelagent.runs.catalog import find_run

    path = find_run(name)
    return path, is_batch(path)


@contextmanager
def working(json: bool) -> Iterator["Progress"]:
    """Around work that runs code. With `json`, a run that is cut short is printed as far as it got."""
    # `ending` is needed in here too, or typer would take a Ctrl-C before its note is shown.
    with ending():
        require_linux()
        from kernelagent.cli.terminal.progress import Progress
        from kernelagent.cli.terminal.screen import print_json
        from kernelagent.runs.batch.result import batch_result
        from kernelagent.runs.result import result_of

        progress = Progress(json=json)
        try:
            with progress:
                yield progress
        except (KernelAgentError, KeyboardInterrupt):
            if json and progress.run:
                print_json(result_of(progress.run))
            elif json and progress.batch:
                print_json(batch_result(progress.batch))
            raise


def conclude(run: "Run", target: "Target", author: "Author", progress: "Progress", json: bool) -> int:
    """Prints how a search ended, and gives its exit status."""
    from kernelagent.cli.terminal import screen, views
    from kernelagent.runs.result import result_of

    views.summary(progress.screen, run, target, author)
    if json:
        screen.print_json(result_of(run))
    return WAITING if run.header.stop == "waiting" else 0 if run.best else 1


def exit_with(verdicts: "list[Verdict]", *, passed: bool) -> NoReturn:
    """Our own failure must not read as the candidate's."""
    if any(verdict.status == "harness_error" for verdict in verdicts):
        sys.exit(MachineError.exit_code)
    sys.exit(0 if passed else 1)


def _fail(message: str, error: BaseException, status: int) -> NoReturn:
    from kernelagent.runs.wording import printable

    with suppress(OSError):
        print(printable("\n".join([message, *getattr(error, "__notes__", [])])), file=sys.stderr, flush=True)
    sys.exit(status)
