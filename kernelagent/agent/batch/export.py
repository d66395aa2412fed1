"""Writes the best solution of every task of a batch into a folder, each once it has passed the judge."""

import os
import re
from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from kernelagent.agent.batch.share import Share, sharing
from kernelagent.agent.batch.turns import Turns
from kernelagent.agent.evaluators import evaluator_for
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Target
from kernelagent.errors import KernelAgentError, UsageError
from kernelagent.export.writing import Exported, Format, NothingToExport, export, require_vacant
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.batch.store import read_batch
from kernelagent.runs.store import read_run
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
    path: Path, output: Path, target: Target, observer: Observer, *, format: Format, force: bool
) -> BatchExported:
    batch = read_batch(path)
    tasks = batch_result(batch).tasks
    runs = {task.task: task.run for task in tasks if task.best and task.run}
    if not runs:
        raise NothingToExport(f"No task of {path} has a correct candidate to export.")
    if os.path.lexists(output) and not output.is_dir():
        raise UsageError(f"{output} is a file, and a batch is exported to a folder. Name a folder.")
    files = file_names([task.task for task in tasks], format)
    for name in runs:
        require_vacant(output / files[name], format, force)

    def export_task(name: str, turns: Turns) -> Exported | str:
        try:
            run = read_run(runs[name])
            share = Share(turns, run.task)
            return export(
                run,
                output / files[name],
                format=format,
                force=force,
                confined=not target.unconfined,
                open_evaluator=lambda: share,
            )
        except KernelAgentError as error:
            return str(error)

    result = BatchExported(path=output, exported={}, errors={}, skipped=[t.task for t in tasks if t.task not in runs])
    with evaluator_for(batch, target) as evaluator, sharing(evaluator) as (turns, pool):
        outcomes = pool.map(lambda name: export_task(name, turns), runs)
        for count, name in enumerate(runs, 1):
            observer.stage(f"Building and checking export {count} of {len(runs)}, for {name}")
            if isinstance(outcome := next(outcomes), str):
                result.errors[name] = outcome
            else:
                result.exported[name] = outcome
    return result


def file_names(tasks: list[str], format: Format) -> dict[str, str]:
    """KernelBench's name for a plain candidate, where the task has one that no other task shares."""
    if format == "wheel":
        return {task: "fast_" + re.sub(r"[^A-Za-z0-9]+", "_", task.removesuffix(".py")).strip("_") for task in tasks}
    theirs = {task: candidate_name(task) for task in tasks if format == "plain"}
    uses = Counter(theirs.values())
    return {
        task: name if (name := theirs.get(task)) and uses[name] == 1 else f"{task.removesuffix('.py')}_fast.py"
        for task in tasks
    }
