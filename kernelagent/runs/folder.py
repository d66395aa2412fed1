"""The files of one folder: written so that a kill leaves the old or the new, and read without trust."""

import contextlib
import json
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelagent.errors import MachineError, UsageError

MAX_FILE_BYTES = 64 << 20
Model = TypeVar("Model", bound=BaseModel)


class Damaged(UsageError):
    def __init__(self, root: Path, name: str, cause: str) -> None:
        super().__init__(f"{root}/{name} is damaged: {cause}. Restore it from a copy, or start a new run.")
        self.name, self.cause = name, cause


class Folder:
    def __init__(self, root: Path, migrations: Sequence[Callable[[dict[str, Any]], None]] = ()) -> None:
        """The `migrations` change each object of a JSON file as it is read."""
        self.root, self._migrations = root, migrations
        # A notebook may change its working directory while a run is open.
        self._real = Path(os.path.realpath(root))

    def path(self, name: str) -> Path:
        """Runs get passed around, so no name and no link may lead out of the folder."""
        path = self._real / name
        if "\0" in name or not path.is_relative_to(self._real) or os.path.realpath(path) != str(path):
            raise self.damaged(name, "it is a link, or lies outside the folder")
        return path

    def damaged(self, name: str, cause: str) -> Damaged:
        return Damaged(self.root, name, cause)

    def names(self, name: str) -> list[str]:
        with self._reading(name):
            return [entry.name for entry in self.path(name).iterdir()]
        return []

    def text(self, name: str) -> str | None:
        """None if there is no such file."""
        with self._reading(name):
            path = self.path(name)
            status = path.stat()
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
                raise self.damaged(name, f"it is not a plain file of at most {MAX_FILE_BYTES >> 20} MiB")
            return path.read_bytes().decode()
        return None

    def model(self, name: str, kind: type[Model]) -> Model | None:
        """None if there is no such file."""
        if (text := self.text(name)) is None:
            return None
        text = text.removeprefix("\ufeff")
        with contextlib.suppress(ValueError, RecursionError):  # The validation says what is wrong with it.
            text = json.dumps(json.loads(text, object_hook=self._migrated)) if self._migrations else text
        try:
            return kind.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            raise self.damaged(name, ": ".join([*map(str, first["loc"]), first["msg"]])) from None

    def write(self, name: str, content: str | BaseModel) -> None:
        if isinstance(content, BaseModel):
            content = json.dumps(content.model_dump(), indent=2, ensure_ascii=False, default=str) + "\n"
        with self._writing(name), os.fdopen(self._open_draft(name), "wb") as file:
            # A server can send half of a surrogate pair, which UTF-8 cannot hold.
            file.write(content.encode(errors="replace"))
            file.truncate()
            os.fsync(file.fileno())
            self._draft(name).replace(self.path(name))
            _sync(self.path(name).parent)

    def reserve(self, name: str, size: int) -> None:
        """Takes disk space now for a later `write`, which then cannot fail for want of it."""
        with self._writing(name), os.fdopen(self._open_draft(name), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)

    def release(self, name: str) -> None:
        """Gives back what `reserve` took, if it was not used."""
        with contextlib.suppress(OSError):
            self._draft(name).unlink()

    def remove(self, name: str) -> None:
        with self._writing(name):
            self.path(name).unlink(missing_ok=True)

    def _migrated(self, fields: dict[str, Any]) -> dict[str, Any]:
        for migrate in self._migrations:
            migrate(fields)
        return fields

    def _draft(self, name: str) -> Path:
        return self.path(str(Path(name).with_name(f".{Path(name).name}.draft")))

    def _open_draft(self, name: str) -> int:
        draft = self._draft(name)
        for parent in reversed(draft.parents):
            if not parent.exists():
                parent.mkdir()
                _sync(parent.parent)
        # No O_TRUNC, which would give reserved space back. O_NONBLOCK, or a planted FIFO would hang us.
        return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except UnicodeDecodeError:
            raise self.damaged(name, "it is not UTF-8 text") from None
        except OSError as error:
            raise UsageError(f"Cannot read {self.root}/{name}: {error.strerror}.") from None

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.release(name)
            raise MachineError(
                f"Cannot write {self.root}/{name}: {error.strerror}. What was stored before it is safe."
            ) from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder; the file itself is safe by now.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
