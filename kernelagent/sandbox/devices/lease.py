"""One measurement at a time on each device, across all kernelagent processes on the machine."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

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
    lock = FileLock(path, mode=0o666)  # NFS grants an exclusive lock only to a user who may write the file.
    _wait_for(lambda: _try_lock(lock), closed)
    try:
        yield
    finally:
        lock.release()


def _wait_for(taken: Callable[[], bool], closed: threading.Event) -> None:
    while not taken():
        if closed.wait(0.01):
            raise MachineError("The evaluator was closed.")


def _try_lock(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    except OSError as error:
        raise MachineError(
            f"Cannot lock {lock.lock_file}: {error.strerror}. Set KERNELAGENT_LOCKS to a folder on a local disk."
        ) from None
    return True
