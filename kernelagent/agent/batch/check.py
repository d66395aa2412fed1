"""Judges a folder of candidates in KernelBench's naming against a folder of tasks."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kernelagent.agent.batch.share import Share, sharing
from kernelagent.agent.batch.turns import Turns
from kernelagent.agent.check import name_of
from kernelagent.agent.evaluators import cause_of, open_evaluator, prepare
from kernelagent.agent.observer import Observer, TaskObserver
from kernelagent.agent.options import Target
from kernelagent.agent.search.baselines import autotune
from kernelagent.errors import KernelAgentError, TaskError, UsageError
from kernelagent.runs.batch.result import TaskResult
from kernelagent.sandbox.evaluator import Evaluator, new_seed
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict
from kernelagent.tasks.discovery import Found, find_tasks
from kernelagent.tasks.files import read_source
from kernelagent.tasks.kernelbench import pair


def check_folders(
    tasks: Path,
    candidates: Sequence[Path],
    settings: JudgeSettings,
    target: Target,
    observer: Observer,
    on_verdict: Callable[[Verdict], None],
) -> list[TaskResult]:
    """`on_verdict` gets the verdicts by task, then by sample."""
    target.require_no_data()
    found = {each.name: each for each in find_tasks([tasks])}
    paired = pair(list(found), candidates)
    results = []
    with open_evaluator(target, settings, observer) as evaluator, sharing(evaluator) as (turns, pool):
        observer.stage(f"Judging {sum(map(len, paired.values()))} candidates")
        for result in pool.map(lambda name: _check_task(found[name], paired[name], settings, turns, observer), paired):
            results.append(result)
            for verdict in result.attempts:
                on_verdict(verdict)
    return results


def _check_task(
    found: Found, files: list[Path], settings: JudgeSettings, turns: Turns, observer: Observer
) -> TaskResult:
    """Only the first sample is scored, as in KernelBench: the best of several would flatter the figures."""
    if not files:
        return TaskResult(task=found.name, state="not_begun")
    if not found.task:
        return TaskResult(task=found.name, state="refused", error=found.error)
    result = TaskResult(task=found.name, state="none_correct")
    try:
        with Share(turns, found.task) as share:
            bench = prepare(share, found.task, TaskObserver(found.name, observer))
            result.device = bench.machine.name
            autotuned = autotune(share, found.task, settings, TaskObserver(found.name, observer))
            result.baselines_ms = (autotuned or bench.preparation).baselines_ms
            for file in files:
                result.attempts.append(_judge(share, found.task, file).model_copy(update={"candidate": name_of(file)}))
    except KernelAgentError as error:
        result.state, result.error = "refused" if isinstance(error, TaskError) else "failed", cause_of(error)
        return result
    if result.attempts[0].status == "ok":
        result.state, result.best = "correct", result.attempts[0]
    return result


def _judge(evaluator: Evaluator, task: Task, file: Path) -> Verdict:
    try:
        source = read_source(file)
    except UsageError as error:
        return Verdict(status="build_error", message=str(error).encode(errors="replace").decode())
    return evaluator.evaluate(task, source, new_seed())
