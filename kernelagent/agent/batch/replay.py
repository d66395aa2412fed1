"""Replays every task of a batch, and sums up the new verdicts."""

from kernelagent.agent.batch.share import each_task
from kernelagent.agent.evaluators import evaluator_for, failure
from kernelagent.agent.observer import Observer, TaskObserver
from kernelagent.agent.options import Target
from kernelagent.agent.replay import replay_on
from kernelagent.errors import KernelAgentError, TaskError, UsageError
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import BatchReplay, batch_result, summary_of
from kernelagent.runs.record import Run
from kernelagent.runs.result import Replay
from kernelagent.runs.store import read_run
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.floor import share_of_floor


def replay_batch(batch: Batch, target: Target, observer: Observer, *, only_best: bool, new_seeds: bool) -> BatchReplay:
    then = batch_result(batch)
    folders = {task.task: task.run for task in then.tasks if task.run}
    runs = ((name, read_run(folder)) for name, folder in folders.items())
    due = {name: run.task for name, run in runs if (run.best if only_best else run.arrived)}
    if not due:
        raise UsageError(f"{batch.folder} has no {'correct candidate' if only_best else 'reply'} to replay.")

    def work(name: str, share: Evaluator) -> Replay:
        run = read_run(folders[name])
        return replay_on(run, share, TaskObserver(name, observer), only_best=only_best, new_seeds=new_seeds)

    # Nothing of the record may pass for a result of the replay.
    unjudged: dict[str, object] = {"attempts": [], "best": None, "share_of_floor": None}
    tasks, changed = {task.task: task.model_copy(update=unjudged) for task in then.tasks}, {}
    with evaluator_for(batch, target) as evaluator:
        observer.stage(f"Replaying {len(due)} of the {len(tasks)} tasks")
        for name, now in each_task(evaluator, due, work):
            run = read_run(folders[name])
            if isinstance(now, KernelAgentError):
                tasks[name] = failure(name, now).model_copy(update={"run": run.folder})
                changed[name] = [attempt.id for attempt in run.arrived if isinstance(now, TaskError)]
            else:
                tasks[name], changed[name] = tasks[name].model_copy(update=_fresh(run, now)), now.changed
            observer.task_ended(tasks[name])
    results = list(tasks.values())
    changed = {name: ids for name, ids in changed.items() if ids}
    return BatchReplay.model_validate(dict(then, tasks=results, summary=summary_of(results), changed=changed))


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
