"""One measurement at a time on each device, across all kernelagent processes on the machine."""

import fcntl
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kernelagent.errors import MachineError

_in_this_process: dict[str, deque[object]] = {}
"""Those that wait for each device, in the order that they came."""


@contextmanager
def lease(device: str, closed: threading.Event) -> Iterator[None]:
    """Waits for the device until `closed` is set. The kernel ends the lease if its holder dies."""
    # Not TMPDIR, which differs from user to user. Containers that share a GPU can point this at a shared folder.
    stem = Path(os.environ.get("KERNELAGENT_LOCKS") or "/tmp") / f"kernelagent-{device}"
    with ExitStack() as held:
        # One contender from each process, so that one with many candidates waiting does not starve the others.
        line, ticket = _in_this_process.setdefault(device, deque()), object()
        line.append(ticket)
        held.callback(line.remove, ticket)
        _wait_for(lambda: line[0] is ticket, closed)
        # Whoever is next holds the queue, so that the last holder cannot take the device straight back.
        with _locked(stem.with_suffix(".queue"), closed):
            held.enter_context(_locked(stem.with_suffix(".lock"), closed))
        yield


@contextmanager
def _locked(path: Path, closed: threading.Event) -> Iterator[None]:
    fd = _open(path)
    try:
        _wait_for(lambda: _try_lock(fd, path), closed)
        yield
    finally:
        os.close(fd)


def _wait_for(taken: Callable[[], bool], closed: threading.Event) -> None:
    while not taken():
        if closed.wait(0.01):
            raise MachineError("The evaluator was closed.")


def _try_lock(fd: int, path: Path) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise MachineError(
            f"Cannot lock {path}: {error.strerror}. Set KERNELAGENT_LOCKS to a folder on a local disk."
        ) from None
    return True


def _open(path: Path) -> int:
    """For writing, without which NFS grants no exclusive lock."""
    try:
        with suppress(FileExistsError):
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            os.fchmod(fd, 0o666)
            return fd
        # Without O_CREAT, which /tmp refuses on another user's file. One that may only be read still locks locally.
        return os.open(path, os.O_NOFOLLOW | (os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY))
    except OSError as error:
        raise MachineError(
            f"Cannot open the device lock {path}: {error.strerror}. Set KERNELAGENT_LOCKS to a folder that exists."
        ) from None
