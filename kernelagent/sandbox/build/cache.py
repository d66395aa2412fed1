"""A folder of finished files, bounded in size. An entry appears by one rename, so a kill leaves no half of one."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

RECENT = 900
"""Seconds for which a used entry is spared, since whoever looked it up may be about to read it."""


class Cache:
    """Each entry is a folder, named by its key."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes

    def find(self, key: str) -> Path | None:
        try:
            os.utime(self.folder / key)
        except FileNotFoundError:
            return None
        return self.folder / key

    @contextlib.contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """An empty folder, which becomes the entry if the block ends well."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".draft-") as draft:
            entry = Path(draft) / "entry"
            entry.mkdir()
            yield entry
            try:
                entry.rename(self.folder / key)
            except OSError:
                if self.find(key) is None:
                    raise
        self._evict()

    def lock(self, key: str) -> FileLock:
        """Spares other threads and processes the same work. The kernel frees the lock of a killed process."""
        # Keys share locks by their first characters, which bounds the number of lock files.
        return FileLock(self.folder / f".lock-{key[:3]}")

    def _evict(self) -> None:
        total = 0
        for used, size, entry in sorted(self._entries(), reverse=True):
            total += size
            unwanted = total > self.max_bytes or entry.name.startswith(".draft-")
            if unwanted and time.time() - used > RECENT:
                self._remove(entry)

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        for entry in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                yield entry.stat().st_mtime, sum(file.stat().st_size for file in entry.iterdir()), entry

    def _remove(self, entry: Path) -> None:
        doomed = self.folder / f".draft-{os.urandom(8).hex()}"
        with contextlib.suppress(FileNotFoundError):
            entry.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)
