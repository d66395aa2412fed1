"""Judges the stored replies of every task of a batch again, here. It writes nothing."""

from pathlib import Path

from kernelagent.agent.batch.share import Share, sharing
from kernelagent.agent.batch.turns import Turns
from kernelagent.agent.evaluators import cause_of, evaluator_for_batch
from kernelagent.agent.observer import Observer, TaskObserver
from kernelagent.agent.options import Target
from kernelagent.agent.replay import replay_on
from kernelagent.errors import KernelAgentError, TaskError, UsageError
from kernelagent.runs.batch.result import BatchReplay, TaskResult, batch_result, summary_of
from kernelagent.runs.batch.store import read_batch
from kernelagent.runs.record import Run
from kernelagent.runs.result import Replay
from kernelagent.runs.store import read_run
from kernelagent.schema.floor import share_of_floor


def replay_batch(path: Path, target: Target, observer: Observer, *, only_best: bool, new_seeds: bool) -> BatchReplay:
    batch = read_batch(path)
    then = batch_result(batch)
    runs = {task.task: task.run for task in then.tasks if task.run and (task.best if only_best else _has_reply(task))}
    if not runs:
        raise UsageError(f"{path} has no {'correct candidate' if only_best else 'reply'} to replay.")
    changed: dict[str, list[str]] = {}

    def replay_task(task: TaskResult, turns: Turns) -> TaskResult:
        run = read_run(runs[task.task])
        try:
            with Share(turns, run.task) as share:
                now = replay_on(run, share, TaskObserver(task.task, observer), only_best=only_best, new_seeds=new_seeds)
        except KernelAgentError as error:
            # Nothing of the record may pass for a result of the replay.
            refused = isinstance(error, TaskError)
            changed[task.task] = [attempt.id for attempt in run.arrived if refused]
            return TaskResult(
                task=task.task, state="refused" if refused else "failed", error=cause_of(error), run=task.run
            )
        changed[task.task] = now.changed
        return task.model_copy(update=_fresh(run, now))

    unjudged: dict[str, object] = {"attempts": [], "best": None, "share_of_floor": None}
    tasks = {task.task: task.model_copy(update=unjudged) for task in then.tasks}
    with evaluator_for_batch(batch, target) as evaluator, sharing(evaluator) as (turns, pool):
        observer.stage(f"Replaying {len(runs)} of the {len(tasks)} tasks")
        for task in pool.map(lambda name: replay_task(tasks[name], turns), runs):
            tasks[task.task] = task
            observer.task_ended(task)
    now = then.model_copy(update={"tasks": list(tasks.values()), "summary": summary_of(list(tasks.values()))})
    return BatchReplay(**dict(now), changed={name: changed[name] for name in runs if changed[name]})


def _fresh(run: Run, now: Replay) -> dict[str, object]:
    """`attempts` has no given or tuned candidate, so our own failure on one has to show in the state."""
    fault = next((verdict.message for verdict in now.verdicts if verdict.status == "harness_error"), None)
    best = now.best
    return {
        "state": "failed" if fault is not None else "correct" if best else "none_correct",
        "error": fault,
        "best": best,
        "attempts": now.attempts,
        "device": now.machine.name,
        "share_of_floor": share_of_floor(run.preparation, best) if best and now.machine.is_like(run.machine) else None,
    }


def _has_reply(task: TaskResult) -> bool:
    return task.run is not None and bool(read_run(task.run).arrived)
