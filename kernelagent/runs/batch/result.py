"""How each task of a batch stands, and what `--json` prints for the whole."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Batch, BatchStop, Entry, Limits
from kernelagent.runs.batch.scores import Score, score
from kernelagent.runs.batch.store import has_run, run_folder
from kernelagent.runs.exchange import EndpointSettings, Usage
from kernelagent.runs.figures import floor_ms, operator_shares
from kernelagent.runs.record import Run, Stop, total_usage
from kernelagent.runs.result import result_of
from kernelagent.runs.store import read_run
from kernelagent.schema.baselines import BaselineTimes
from kernelagent.schema.floor import share_of_floor
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.verdict import Verdict
from kernelagent.tasks.discovery import matches, split_sample

State = Literal["correct", "none_correct", "qualified", "refused", "failed", "unfinished", "waiting", "not_begun"]


class TaskResult(BaselineTimes, BaseModel):
    task: str
    """Its name in the batch, such as `level1/19_ReLU.py`; for a sample, `level1/19_ReLU.py#2`."""
    state: State
    """`refused`: the task is broken or unverifiable. `failed`: the endpoint or the machine failed on it."""
    best: Verdict | None = None
    error: str | None = None
    run: Path | None = None
    """Its own run, once it has qualified."""
    device: str | None = None
    floor_ms: float | None = None
    """With `SIZES`, the geometric mean, as the other times are."""
    share_of_floor: float | None = None
    """The floor over the best candidate's time."""
    slowest_operator: str | None = None
    slowest_share: float | None = None
    """Of the time that eager's operators take."""
    attempts: list[Verdict] = []
    models: list[str] = []
    usage: Usage = Usage()
    stop: Stop | None = None


class Summary(BaseModel):
    folders: list[Score]
    """Each has the tasks that lie directly in it."""
    overall: Score


class BatchResult(BaseModel):
    run: Path
    """The batch's folder."""
    tasks: list[TaskResult]
    summary: Summary
    dry_run: bool
    stop: BatchStop | None
    settings: JudgeSettings
    endpoint: EndpointSettings | None
    limits: Limits

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pass_at(self) -> dict[int, float]:
        return self.summary.overall.pass_at

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fast_p_at(self) -> dict[int, dict[str, float]]:
        return self.summary.overall.headline.fast_p_at

    @property
    def cost(self) -> float:
        return self.summary.overall.usage.cost_usd or 0


class BatchReplay(BatchResult):
    """The verdicts and the summary are those of the replay."""

    changed: dict[str, list[str]]
    """For each task with any, the ids of the attempts whose status differs."""


def batch_result(batch: Batch) -> BatchResult:
    tasks = [task_result(batch, entry) for entry in batch.manifest.tasks]
    return BatchResult.model_validate(dict(batch.manifest, run=batch.folder, tasks=tasks, summary=summary_of(tasks)))


def task_result(batch: Batch, entry: Entry) -> TaskResult:
    """A run that can't be read does not hide the others."""
    failure: State = "refused" if entry.refused else "failed"
    try:
        if not has_run(batch, entry):
            return TaskResult(task=entry.name, state=failure if entry.error else "not_begun", error=entry.error)
        run = read_run(run_folder(batch, entry))
    except UsageError as error:
        return TaskResult(task=entry.name, state="failed", error=str(error))
    result, profile = result_of(run), run.preparation.profile
    shares = operator_shares(profile) if profile else {}
    return TaskResult(
        task=entry.name,
        state=failure if entry.error else _state(run) if batch.manifest.is_searched(entry) else "qualified",
        best=result.best,
        error=entry.error,
        run=run.folder,
        device=run.machine.name,
        baselines_ms=run.preparation.baselines_ms,
        floor_ms=floor_ms(run.preparation),
        share_of_floor=share_of_floor(run.preparation, result.best) if result.best else None,
        slowest_operator=next(iter(shares), None),
        slowest_share=max(shares.values(), default=None),
        attempts=result.attempts,
        models=result.models,
        usage=run.usage,
        stop=run.header.stop,
    )


def _state(run: Run) -> State:
    if run.header.stop == "waiting":
        return "waiting"
    if not run.header.stop:
        return "unfinished"
    return "correct" if run.best else "none_correct"


def summary_of(tasks: list[TaskResult]) -> Summary:
    folders: dict[str, list[TaskResult]] = {}
    for task in tasks:
        folders.setdefault(str(Path(task.task).parent), []).append(task)
    return Summary(folders=[score_of(name, inner) for name, inner in folders.items()], overall=score_of("all", tasks))


def score_of(name: str, tasks: list[TaskResult]) -> Score:
    samples: dict[str, list[Verdict | None]] = {}
    for task in tasks:
        samples.setdefault(split_sample(task.task)[0], []).append(task.best)
    return score(name, list(samples.values()), total_usage(task.usage for task in tasks))


def models_in(tasks: list[TaskResult]) -> list[str]:
    return list(dict.fromkeys(model for task in tasks for model in task.models))


def find_task(batch: Batch, name: str) -> Path:
    """The run of the one task that `name` fits, as a pattern of --include would."""
    entries = batch.manifest.tasks
    fitting = [each for each in entries if each.name == name] or [e for e in entries if matches(e.name, [name])]
    if len(fitting) != 1:
        example = (fitting or entries)[0].name
        raise UsageError(f"{name!r} fits {len(fitting)} tasks of {batch.folder}. Name one, such as {example}.")
    if not has_run(batch, fitting[0]):
        raise UsageError(f"{fitting[0].name} has no run. {fitting[0].error or 'The batch has not reached it.'}")
    return run_folder(batch, fitting[0])
