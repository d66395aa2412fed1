"""One measurement at a time on each device, across all kernelagent processes on the machine."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kernelagent.errors import MachineError


@contextmanager
def lease(device: str, closed: threading.Event) -> Iterator[None]:
    """Waits for the device until `closed` is set. The kernel ends the lease if its holder dies."""
    # Not TMPDIR, which differs from user to user. Containers that share a GPU can point this at a shared folder.
    stem = Path(os.environ.get("KERNELAGENT_LOCKS") or "/tmp") / f"kernelagent-{device}"
    with ExitStack() as held:
        # Whoever is next holds the queue, so that the last holder cannot take the device straight back.
        with _locked(stem.with_suffix(".queue"), closed):
            held.enter_context(_locked(stem.with_suffix(".lock"), closed))
        yield


@contextmanager
def _locked(path: Path, closed: threading.Event) -> Iterator[None]:
    fd = _open(path)
    try:
        while not _try_lock(fd):
            if closed.wait(0.01):
                raise MachineError("The evaluator was closed.")
        yield
    finally:
        os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open(path: Path) -> int:
    try:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            # Without O_CREAT, which /tmp refuses on another user's file.
            return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        os.fchmod(fd, 0o444)
    except OSError as error:
        raise MachineError(
            f"Cannot open the device lock {path}: {error.strerror}. Set KERNELAGENT_LOCKS to a folder for it."
        ) from None
    return fd
