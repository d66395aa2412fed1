"""A batch of a workload's blocks, with what was measured of the whole: the further files, and what `--json` prints."""

from pathlib import Path

from pydantic import BaseModel

from kernelagent.runs.batch.record import Batch, BatchStop
from kernelagent.runs.batch.result import TaskResult, batch_result
from kernelagent.runs.exchange import Usage
from kernelagent.runs.folder import Folder
from kernelagent.schema.verdict import Ratio, Verdict
from kernelagent.schema.workload import Block, Difference, Outcome, Survey, Timed

SURVEY, OUTCOME, EXPORT = "workload.json", "outcome.json", "fast.py"


class BlockResult(Block):
    best: Verdict | None = None
    kept: bool = False
    reason: str = ""
    """Why it was kept, or not."""


class Accelerated(BaseModel):
    run: Path | None = None
    """The batch's folder. None for a dry run, and if no block is worth a search."""
    workload: str
    device: str
    settings: list[Timed]
    baseline: Timed
    """The fastest of PyTorch's `settings`."""
    most_speedup: float
    """If every block ran at its floor."""
    blocks: list[BlockResult]
    time_ms: float | None = None
    """The baseline's if no kernel helps. None until the search has ended, as is `speedup`."""
    speedup: float | None = None
    interval: Ratio | None = None
    patched: Timed | None = None
    served: float | None = None
    """The share of the calls to patched submodules that a kernel took."""
    difference: Difference | None = None
    export: Path | None = None
    how_to_call: list[str] = []
    notes: list[str] = []
    stop: BatchStop | None = None
    models: list[str] = []
    usage: Usage = Usage()


def read_survey(batch: Batch) -> Survey | None:
    """None for an ordinary batch."""
    return Folder(batch.folder).model(SURVEY, Survey)


def read_outcome(batch: Batch, tasks: list[TaskResult]) -> Outcome | None:
    """None also if the search has found better kernels since."""
    outcome = Folder(batch.folder).model(OUTCOME, Outcome)
    return outcome if outcome and outcome.attempts == best_attempts(tasks) else None


def best_attempts(tasks: list[TaskResult]) -> dict[str, str]:
    return {task.task: task.best.candidate for task in tasks if task.best}


def surveyed(survey: Survey) -> Accelerated:
    blocks = [BlockResult(**dict(block)) for block in survey.blocks]
    return Accelerated.model_validate(dict(survey, blocks=blocks, most_speedup=survey.most_speedup))


def accelerated(batch: Batch, survey: Survey) -> Accelerated:
    searched, result = batch_result(batch), surveyed(survey)
    tasks, outcome = {task.task: task for task in searched.tasks}, read_outcome(batch, searched.tasks)
    result.run, result.stop, result.usage = batch.folder, searched.stop, searched.summary.overall.usage
    result.models = list(dict.fromkeys(model for task in tasks.values() for model in task.models))
    for block in result.blocks:
        task = tasks.get(block.task) or TaskResult(task=block.task, state="not_begun")
        block.best = task.best
        block.kept = bool(outcome and outcome.patched and task.best and block.task not in outcome.rejected)
        block.reason = _reason(task, outcome)
    if outcome:
        result.baseline, result.patched, result.interval = outcome.baseline, outcome.patched, outcome.speedup
        result.served, result.difference, result.how_to_call = outcome.served, outcome.difference, outcome.usage
        result.time_ms = (outcome.patched or outcome.baseline).time_ms
        result.speedup = outcome.speedup.speedup if outcome.speedup else 1.0
        result.export = batch.folder / EXPORT if outcome.patched else None
    return result


def _reason(task: TaskResult, outcome: Outcome | None) -> str:
    if task.best:
        return (
            outcome.rejected.get(task.task, "it saves the workload time or memory")
            if outcome
            else "not tried in it yet"
        )
    if task.error or task.state == "waiting":
        return task.error or "waiting for replies"
    return "no candidate was correct" if task.attempts else "it has been given no reply"
