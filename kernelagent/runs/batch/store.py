"""A batch's folder. docs/reference.md lists the files."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from kernelagent.runs.batch.record import Batch, Entry, Manifest
from kernelagent.runs.folder import Folder
from kernelagent.runs.layout import Layout
from kernelagent.runs.store import RUN
from kernelagent.schema.task import Task
from kernelagent.tasks.discovery import Found

BATCH = Layout("batch", Manifest, written_first={"sources", "workload.json", ".workload.json.draft"})


def is_batch(path: Path) -> bool:
    return BATCH.is_at(path)


def read_batch(path: Path) -> Batch:
    """The batch at `path` as it stands. It takes no lock and writes nothing."""
    manifest = BATCH.read_header(path)
    if [entry.number for entry in manifest.tasks] != list(range(1, len(manifest.tasks) + 1)):
        raise Folder(path).damaged(BATCH.header, "its tasks are not numbered in order")
    return Batch(folder=path, manifest=manifest)


def run_folder(batch: Batch, entry: Entry) -> Path:
    Folder(batch.folder).path(f"tasks/{entry.key}")  # Refuses a link.
    return batch.folder / "tasks" / entry.key


def has_run(batch: Batch, entry: Entry) -> bool:
    return RUN.is_at(run_folder(batch, entry))


def has_source(batch: Batch, entry: Entry) -> bool:
    """False for a file that could not be read when the batch began."""
    return os.path.lexists(batch.folder / _source(entry))


def read_source(batch: Batch, entry: Entry) -> Task:
    folder = Folder(batch.folder)
    if not (task := folder.model(_source(entry), Task)):
        raise folder.damaged(_source(entry), "it is missing")
    return task


def _source(entry: Entry) -> str:
    return f"sources/{entry.key}.json"


class BatchStore:
    """The one writer of a manifest. It may be called from several threads."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._folder = Folder(batch.folder)
        self._lock = threading.RLock()

    def save(self, **changes: object) -> None:
        with self._lock:
            manifest = Manifest.model_validate({**dict(self.batch.manifest), **changes})
            self._folder.write(BATCH.header, manifest)
            self.batch.manifest = manifest

    def save_error(self, entry: Entry, error: str | None, *, refused: bool = False) -> Entry:
        changed = entry.model_copy(update={"error": error, "refused": refused})
        with self._lock:
            if changed not in self.batch.manifest.tasks:
                self.save(tasks=[changed if old.number == entry.number else old for old in self.batch.manifest.tasks])
        return changed


def entries_for(found: Sequence[Found]) -> list[Entry]:
    return [
        Entry(number=number, name=each.name, error=each.error, refused=each.task is None, time_ms=each.time_ms)
        for number, each in enumerate(found, 1)
    ]


@contextlib.contextmanager
def create_batch(
    path: Path, manifest: Manifest, found: Sequence[Found], files: Mapping[str, str | BaseModel] | None = None
) -> Iterator[BatchStore]:
    """Every task is copied in now, so that the batch can be moved and resumed before it has reached them all."""
    with BATCH.claimed(path) as folder:
        for entry, each in zip(manifest.tasks, found, strict=True):
            if each.task:
                folder.write(_source(entry), each.task)
            else:
                folder.remove(_source(entry))  # One that a kill left behind.
        for name, content in (files or {}).items():
            folder.write(name, content)
        folder.write(BATCH.header, manifest)  # Last, because it is what makes the folder a batch.
        yield BatchStore(Batch(folder=path, manifest=manifest))


@contextlib.contextmanager
def open_batch(path: Path) -> Iterator[BatchStore]:
    with BATCH.locked(path):
        yield BatchStore(read_batch(path))
