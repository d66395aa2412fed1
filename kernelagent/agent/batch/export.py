"""Writes the best solution of every task of a batch into a folder, each once it has passed the judge."""

import os
import re
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from pydantic import BaseModel

from kernelagent.agent.batch.share import each_task
from kernelagent.agent.evaluators import evaluator_for
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Target
from kernelagent.errors import KernelAgentError, UsageError
from kernelagent.export.writing import Exported, Format, NothingToExport, export, require_vacant
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.store import read_run
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.tasks.discovery import bare_name
from kernelagent.tasks.kernelbench import candidate_name


class BatchExported(BaseModel):
    path: Path
    """The folder."""
    exported: dict[str, Exported]
    """By task."""
    errors: dict[str, str]
    """For each task that has a correct candidate and was not written, the cause."""
    skipped: list[str]
    """The tasks with no correct candidate."""


def export_batch(
    batch: Batch, output: Path, target: Target, observer: Observer, *, format: Format, force: bool
) -> BatchExported:
    tasks = batch_result(batch).tasks
    runs = {task.task: task.run for task in tasks if task.best and task.run}
    if not runs:
        raise NothingToExport(f"No task of {batch.folder} has a correct candidate to export.")
    if os.path.lexists(output) and not output.is_dir():
        raise UsageError(f"{output} is a file, and a batch is exported to a folder. Name a folder.")
    files = file_names([task.task for task in tasks], format)
    for name in runs:
        require_vacant(output / files[name], format, force)

    def work(name: str, share: Evaluator) -> Exported:
        run, path, confined = read_run(runs[name]), output / files[name], not target.unconfined
        return export(
            run, path, format=format, force=force, confined=confined, open_evaluator=lambda: nullcontext(share)
        )

    result = BatchExported(path=output, exported={}, errors={}, skipped=[t.task for t in tasks if t.task not in runs])
    with evaluator_for(batch, target) as evaluator:
        observer.stage(f"Building and checking {len(runs)} exports")
        for name, outcome in each_task(evaluator, {name: read_run(run).task for name, run in runs.items()}, work):
            observer.stage(f"Checked the export of {name}")
            if isinstance(outcome, KernelAgentError):
                result.errors[name] = str(outcome)
            else:
                result.exported[name] = outcome
    return result


def file_names(tasks: list[str], format: Format) -> dict[str, str]:
    """KernelBench's name for a plain candidate, where the task has one that no other task shares."""
    if format == "wheel":
        return {task: "fast_" + re.sub(r"[^A-Za-z0-9]+", "_", bare_name(task)).strip("_") for task in tasks}
    theirs = {task: candidate_name(task) for task in tasks if format == "plain"}
    uses = Counter(theirs.values())
    return {
        task: name if (name := theirs.get(task)) and uses[name] == 1 else f"{bare_name(task).replace('#', '_')}_fast.py"
        for task in tasks
    }
