"""Judges candidates that were written elsewhere."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kernelagent.agent.batch.share import each_task
from kernelagent.agent.evaluators import failure, open_evaluator, prepare
from kernelagent.agent.observer import Observer, TaskObserver
from kernelagent.agent.options import Options
from kernelagent.agent.search.baselines import autotune
from kernelagent.agent.search.threads import thread_pool
from kernelagent.errors import KernelAgentError, UsageError
from kernelagent.runs.batch.result import TaskResult
from kernelagent.sandbox.evaluator import Evaluator, new_seed
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict
from kernelagent.tasks.discovery import find_tasks
from kernelagent.tasks.files import read_source, read_task
from kernelagent.tasks.kernelbench import pair


def check(path: Path, candidates: Sequence[Path], options: Options, observer: Observer) -> list[Verdict]:
    task, sources = read_task(path), {file: read_source(file) for file in candidates}
    with open_evaluator(options.target, options.settings, observer) as evaluator:
        return _check_task(task, candidates, sources.__getitem__, options, evaluator, observer).attempts


def check_folders(path: Path, candidates: Sequence[Path], options: Options, observer: Observer) -> list[TaskResult]:
    """The candidates are folders of files in KernelBench's naming."""
    options.target.require_no_data()
    found = {each.name: each for each in find_tasks([path])}
    files = pair(list(found), candidates)
    tasks = {name: task for name in files if files[name] and (task := found[name].task)}
    results = {
        name: TaskResult(task=name, state="refused", error=found[name].error)
        if files[name]
        else TaskResult(task=name, state="not_begun")
        for name in files
    }
    observers = {name: TaskObserver(name, observer) for name in tasks}

    def work(name: str, share: Evaluator) -> TaskResult:
        return _check_task(tasks[name], files[name], read_source, options, share, observers[name])

    with open_evaluator(options.target, options.settings, observer) as evaluator:
        observer.stage(f"Judging {sum(map(len, files.values()))} candidates")
        for name, outcome in each_task(evaluator, tasks, work):
            result = failure(name, outcome) if isinstance(outcome, KernelAgentError) else outcome
            results[name] = result.model_copy(update={"task": name, "attempts": observers[name].verdicts})
            for verdict in results[name].attempts:
                observer.checked(verdict)
    return list(results.values())


def _check_task(
    task: Task,
    files: Sequence[Path],
    read: Callable[[Path], str],
    options: Options,
    evaluator: Evaluator,
    observer: Observer,
) -> TaskResult:
    """Only the first candidate is scored, as in KernelBench: the best of several would flatter the figures."""

    def judge(file: Path) -> Verdict:
        try:
            source = read(file)
        except UsageError as error:
            return Verdict(status="build_error", message=_storable(error))
        return evaluator.evaluate(task, source, new_seed(), on_stage=lambda stage: observer.stage(f"{file}: {stage}"))

    bench = prepare(evaluator, task, observer)
    baselines = (autotune(evaluator, task, options.settings, observer) or bench.preparation).baselines_ms
    result = TaskResult(task=task.filename, state="none_correct", device=bench.machine.name, baselines_ms=baselines)
    with thread_pool(evaluator.slots) as pool:
        for file, verdict in zip(files, pool.map(judge, files), strict=True):
            result.attempts.append(verdict.model_copy(update={"candidate": _storable(file)}))
            observer.checked(result.attempts[-1])
    if result.attempts[0].status == "ok":
        result.state, result.best = "correct", result.attempts[0]
    return result


def _storable(text: object) -> str:
    """A file name may hold bytes that JSON can't."""
    return str(text).encode(errors="replace").decode()
