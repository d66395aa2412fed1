"""What the folders of runs and of batches have in common: a header with a format, and one writer at a time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from kernelagent.errors import MachineError, UsageError
from kernelagent.runs.folder import Folder
from kernelagent.runs.migrations import since
from kernelagent.runs.record import FORMAT

LOCK = ".kernelagent-lock"
Model = TypeVar("Model", bound=BaseModel, covariant=True)


class _Versioned(BaseModel):
    format: int


@dataclass(frozen=True)
class Layout(Generic[Model]):
    noun: str
    model: type[Model]
    """Of the header."""
    written_first: set[str]
    """The header comes last, because it is what makes the folder a run or a batch. A kill may leave only these."""

    @property
    def header(self) -> str:
        return f"{self.noun}.json"

    def is_at(self, path: Path) -> bool:
        return os.path.lexists(path / self.header)

    def migrated(self, path: Path) -> Folder:
        """The folder, read through the migrations from its format. A later one is refused."""
        found = Folder(path).model(self.header, _Versioned) or _Versioned(format=FORMAT)
        if found.format > FORMAT:
            raise UsageError(
                f"{path} has format {found.format}, and this version reads up to {FORMAT}. Upgrade kernelagent."
            )
        return Folder(path, [migration.of_object for migration in since(found.format)])

    def read_header(self, path: Path) -> Model:
        if not (header := self.migrated(path).model(self.header, self.model)):
            raise UsageError(
                f"{path} is not a {self.noun}: it has no {self.header}. `kernelagent runs` lists the stored runs."
            )
        return header

    def require_vacant(self, path: Path) -> None:
        """A new one needs a folder that is absent, empty, or left by a kill before it began."""
        if path.is_file():
            raise UsageError(f"{path} is a file. Name a new or empty folder with --run-dir.")
        names = set(Folder(path).names("."))
        if self.header in names:
            raise UsageError(
                f"{path} already holds a {self.noun}. Go on with `kernelagent resume`, or name another --run-dir."
            )
        if names and not (LOCK in names and names <= {LOCK, f".{self.header}.draft", *self.written_first}):
            raise UsageError(f"{path} is not empty. Name a new or empty folder with --run-dir.")

    @contextmanager
    def claimed(self, path: Path) -> Iterator[Folder]:
        """A new folder, locked. It is looked at again under the lock, since another process may have been quicker."""
        self.require_vacant(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MachineError(f"Cannot create {path}: {error.strerror}. Name another place with --run-dir.") from None
        with _lock(path):
            self.require_vacant(path)
            yield Folder(path)

    def locked(self, path: Path) -> ExitStack:
        self.read_header(path)  # No lock file is left in a folder of another kind.
        return _lock(path)


def _lock(path: Path) -> ExitStack:
    """The kernel drops it when its process dies, so none is ever stale."""
    held = ExitStack()
    try:
        held.enter_context(FileLock(Folder(path).path(LOCK), timeout=0))
    except Timeout:
        raise UsageError(f"Another process is working on {path}. Wait for it, or stop it.") from None
    except OSError as error:
        raise MachineError(f"Cannot lock {path}: {error.strerror}. Use a writable folder.") from None
    return held
