"""Where runs are kept, and which one the user means."""

import itertools
import os
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from kernelagent.errors import MachineError, UsageError
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import BatchResult, batch_result
from kernelagent.runs.batch.store import BATCH, is_batch, read_batch
from kernelagent.runs.batch.workload import Accelerated, accelerated, read_survey
from kernelagent.runs.record import Run
from kernelagent.runs.result import Result, result_of
from kernelagent.runs.store import RUN, read_run

RUNS = Path("runs")


def new_folder(name: str) -> Path:
    """Creates a folder under `./runs` that no other process has taken."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", name)[:60]
    try:
        return _new_entry(f"{name}-{datetime.now():%Y%m%d-%H%M%S}", Path.mkdir)
    except OSError as error:
        raise MachineError(f"Cannot create a run in ./{RUNS}: {error.strerror}. Name a place with --run-dir.") from None


def link_into_runs(folder: Path, note: Callable[[str], None]) -> None:
    """Links a run or a batch that is stored elsewhere into `./runs`, so that it is found like any other."""
    real, runs = Path(os.path.realpath(folder)), Path(os.path.realpath(RUNS))
    if runs.is_relative_to(real) or any(os.path.realpath(entry) == str(real) for entry in RUNS.glob("*")):
        return
    target = real if folder.is_absolute() else os.path.relpath(real, runs)
    try:
        _new_entry(real.name, lambda link: link.symlink_to(target))
    except OSError as error:
        note(f"Cannot link {folder} into ./{RUNS}: {error.strerror}. So `latest` will not find it; give its path.")


def _new_entry(stem: str, create: Callable[[Path], None]) -> Path:
    RUNS.mkdir(exist_ok=True)
    for count in itertools.count(1):
        entry = RUNS / (stem if count == 1 else f"{stem}-{count}")
        try:
            create(entry)
        except FileExistsError:
            continue
        break
    return entry


def stored_runs() -> list[Path]:
    """The runs and batches under `./runs`, oldest first."""
    folders = {file.parent for name in (RUN.header, BATCH.header) for file in RUNS.glob(f"*/{name}")}
    return sorted(folders, key=lambda run: (_age(run), run))


def read_stored(path: Path) -> Run | Batch:
    return read_batch(path) if is_batch(path) else read_run(path)


def stored_result(stored: Run | Batch) -> Result | BatchResult | Accelerated:
    """What `--json` prints for it."""
    if isinstance(stored, Run):
        return result_of(stored)
    return accelerated(stored, survey) if (survey := read_survey(stored)) else batch_result(stored)


def read_stored_runs() -> dict[Path, Run | Batch | UsageError]:
    """One that can't be read does not hide the others."""
    runs: dict[Path, Run | Batch | UsageError] = {}
    for path in stored_runs():
        try:
            runs[path] = read_stored(path)
        except UsageError as error:
            runs[path] = error
    return runs


def find_run(name: str) -> Path:
    """`name` is a path, `latest`, or the start of one name under `./runs`."""
    if RUN.is_at(Path(name)) or is_batch(Path(name)):
        return Path(name)
    runs = stored_runs()
    if name == "latest" and runs:
        return runs[-1]
    prefix = name.removeprefix(f"{RUNS}/")
    matches = [run for run in runs if run.name == prefix] or [run for run in runs if run.name.startswith(prefix)]
    if prefix and len(matches) == 1:
        return matches[0]
    if prefix and matches:
        raise UsageError(
            f"{name!r} fits {len(matches)} runs, such as {matches[-2]} and {matches[-1]}. Give more of it."
        )
    hint = "`kernelagent runs` lists those under ./runs" if runs else "There is none under ./runs"
    raise UsageError(
        f"There is no run {name!r}. {hint}; for one stored elsewhere, give the folder with its {RUN.header}."
    )


def _age(run: Path) -> float:
    try:
        return (BATCH if is_batch(run) else RUN).read_header(run).created.timestamp()
    except UsageError:
        # A damaged run keeps its place, so that `latest` reports it instead of quietly taking an older one.
        return run.stat().st_mtime
