"""The commands that run code. Each reads its options, calls one function, prints, and gives its exit status."""

from collections.abc import Sequence
from json import loads
from pathlib import Path
from typing import Any

from kernelagent.agent import check as checking
from kernelagent.agent import demo as demonstrating
from kernelagent.agent import optimize as optimizing
from kernelagent.agent import replay as replaying
from kernelagent.agent.batch.export import export_batch
from kernelagent.agent.doctor import diagnose
from kernelagent.agent.dry_run import dry_run
from kernelagent.agent.evaluators import evaluator_for
from kernelagent.agent.options import Options, Target, read_options
from kernelagent.cli.terminal import batch_views, views, workload_views
from kernelagent.cli.terminal.progress import Progress
from kernelagent.errors import MachineError, TaskError, UsageError
from kernelagent.export import writing
from kernelagent.models.acceleration import accelerate as accelerating
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import BatchResult, TaskResult, batch_result
from kernelagent.runs.batch.store import is_batch, read_batch
from kernelagent.runs.batch.workload import Accelerated, read_survey
from kernelagent.runs.catalog import find_run, read_stored, stored_result
from kernelagent.runs.record import Run
from kernelagent.runs.result import Result
from kernelagent.schema.verdict import Verdict
from kernelagent.schema.workload import Survey
from kernelagent.tasks.discovery import find_tasks
from kernelagent.tasks.problems.reading import is_problem

WAITING = 3


def accelerate(workload: Path, output: Path | None, force: bool, json: bool, **given: Any) -> int:
    options = _read(given)
    with Progress(json=json) as progress:
        result = accelerating.accelerate(workload, output, options, progress, force=force)
    if result.run:
        return _conclude_workload(result, options, progress)
    progress.output(result)
    return int(not options.dry_run)


def optimize(task: Path, json: bool, **given: Any) -> int:
    options = _read(given | {"samples": None} if given["dry_run"] else given)
    search = optimizing.optimize if given["samples"] is None else optimizing.optimize_samples
    with Progress(json=json) as progress:
        outcome = dry_run(task, options, progress) if options.dry_run else search(task, options, progress)
    if isinstance(outcome, Run | Batch):
        return _conclude(outcome, options, progress)
    views.dry_run(progress.screen, outcome, with_requests=not json)
    progress.output(outcome)
    return 0


def batch(folders: list[Path], include: list[str] | None, exclude: list[str] | None, json: bool, **given: Any) -> int:
    options = _read(given)
    with Progress(json=json) as progress:
        stored = optimizing.optimize_batch(find_tasks(folders, include or [], exclude or []), options, progress)
    return _conclude(stored, options, progress)


def resume(run: str, output: Path | None, workload: Path | None, json: bool, **given: Any) -> int:
    path, options = find_run(run), _read(given)
    if whole := _of_a_workload(path, output or workload):
        with Progress(json=json) as progress:
            result = accelerating.resume(*whole, workload, output, options, progress)
        return _conclude_workload(result, options, progress)
    with Progress(json=json) as progress:
        stored = optimizing.resume(path, options, progress)
    return _conclude(stored, options, progress)


def demo(json: bool, **given: Any) -> int:
    options = _read(given, baseline="eager")
    with Progress(json=json) as progress:
        run = demonstrating.demo(options, progress)
    status = _conclude(run, options, progress)
    views.after_demo(progress.screen, demonstrating.TASK)
    return status


def check(task: Path, candidates: list[Path], json: bool, **given: Any) -> int:
    options, tasks = _read(given, baseline="both"), []
    with Progress(json=json) as progress:
        if task.is_dir() and not is_problem(task):
            tasks = checking.check_folders(task, candidates, options, progress)
            verdicts = [verdict for each in tasks for verdict in each.attempts]
        else:
            verdicts = checking.check(task, candidates, options, progress)
    if tasks:
        batch_views.tasks(progress.screen, tasks)
    if any(each.state == "refused" for each in tasks):
        return _own_failure(tasks) or TaskError.exit_code
    return _own_failure(tasks, verdicts) or int(any(verdict.status != "ok" for verdict in verdicts))


def replay(run: str, best: bool, new_seeds: bool, json: bool, **given: Any) -> int:
    stored, target = read_stored(find_run(run)), _read(given).target
    if isinstance(stored, Batch):
        with Progress(json=json) as progress:
            now = replaying.replay_batch(stored, target, progress, only_best=best, new_seeds=new_seeds)
        batch_views.replay(progress.screen, now)
        progress.output(now)
        return _own_failure(now.tasks) or int(bool(now.changed))
    with Progress(json=json) as progress:
        for note in _unchecked(stored, target):
            progress.note(note)
        replayed = replaying.replay(stored, target, progress, only_best=best, new_seeds=new_seeds)
    views.replay(progress.screen, replayed, stored)
    progress.output(replayed)
    return _own_failure(verdicts=replayed.verdicts) or int(bool(replayed.changed))


def export(
    run: str, output: Path, format: writing.Format, attempt: str | None, force: bool, json: bool, **given: Any
) -> int:
    stored, target, workload = read_stored(find_run(run)), _read(given).target, given["workload"]
    if whole := _of_a_workload(stored.folder, workload):
        if attempt is not None or format == "plain":
            raise UsageError(f"That is for a single block. Export one of those under {stored.folder / 'tasks'}.")
        with Progress(json=json) as progress:
            result = accelerating.export(*whole, workload, output, target, progress, format=format, force=force)
        _conclude_workload(result, _read(given), progress)
        return int(not result.export)
    if isinstance(stored, Batch):
        if attempt is not None:
            raise UsageError(f"--attempt is for a single run. Export one of those under {stored.folder / 'tasks'}.")
        with Progress(json=json) as progress:
            written = export_batch(stored, output, target, progress, format=format, force=force)
        batch_views.exported(progress.screen, written)
        progress.output(written)
        return int(bool(written.errors))
    with Progress(json=json) as progress:
        progress.stage("Building the export as its user will, and checking it")
        exported = writing.export(
            stored,
            output,
            format=format,
            attempt=attempt,
            force=force,
            confined=not target.unconfined,
            open_evaluator=lambda: evaluator_for(stored, target),
        )
    exported.warnings += _unchecked(stored, target)
    views.exported(progress.screen, exported)
    progress.output(exported)
    return 0


def doctor(json: bool) -> int:
    with Progress(json=json) as progress:
        diagnosis = diagnose(progress)
    views.diagnosis(progress.screen, diagnosis)
    progress.output(diagnosis)
    return 0 if diagnosis.ready else MachineError.exit_code


def _read(given: dict[str, Any], baseline: str = "best") -> Options:
    replies, body = given.get("replies") or [None], given.get("extra_body")
    if replies[1:]:
        raise UsageError("--replies takes one path. Put the files into one folder, and give that.")
    try:
        body = None if body is None else loads(body)
    except RecursionError:
        raise UsageError("Bad value for --extra-body: it is nested far too deep.") from None
    except ValueError as error:
        raise UsageError(f"--extra-body takes a JSON object, such as '{{\"top_p\": 0.9}}': {error}.") from None
    return read_options(baseline, **given | {"replies": replies[0], "extra_body": body})


def _of_a_workload(path: Path, needed_for: Path | None) -> tuple[Batch, Survey] | None:
    if is_batch(path) and (survey := read_survey(batch := read_batch(path))):
        return batch, survey
    if needed_for:
        raise UsageError(f"{path} was not begun by `accelerate`, so there is no use for {needed_for}.")
    return None


def _conclude_workload(result: Accelerated, options: Options, progress: Progress) -> int:
    workload_views.summary(progress.screen, result, options.target, options.author)
    progress.output(result)
    failure = _own_failure(batch_result(read_batch(result.run)).tasks) if result.run else 0
    return failure or (WAITING if result.stop == "waiting" else int(not result.export))


def _conclude(stored: Run | Batch, options: Options, progress: Progress) -> int:
    """Prints how a search ended."""
    waiting = WAITING if stored.header.stop == "waiting" else 0
    views.summary(progress.screen, stored, options.target, options.author)
    progress.output(result := stored_result(stored))
    if isinstance(result, Result):
        return waiting or int(not result.best)
    assert isinstance(result, BatchResult)
    went_well = any(task.best or task.state == "qualified" for task in result.tasks)
    return _own_failure(result.tasks) or waiting or int(not went_well)


def _own_failure(tasks: Sequence[TaskResult] = (), verdicts: Sequence[Verdict] = ()) -> int:
    """It must not read as a candidate's."""
    failed = any(task.state == "failed" for task in tasks) or any(each.status == "harness_error" for each in verdicts)
    return MachineError.exit_code if failed else 0


def _unchecked(run: Run, target: Target) -> list[str]:
    """No error, since whoever is sent a run may not have its author's tensors."""
    if lacking := " and ".join(f"{flag} FILE" for flag in target.lacks(run.preparation)):
        return [f"The run was checked on its author's own tensors too, and this check is without them. Pass {lacking}."]
    return []
