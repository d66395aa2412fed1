"""Judges the stored replies and candidates of a run or a batch again, here. It writes nothing."""

from kernelagent.agent.batch.share import each_task
from kernelagent.agent.evaluators import evaluator_for, failure, prepare
from kernelagent.agent.llm.arrival import answer_in
from kernelagent.agent.observer import Observer, TaskObserver
from kernelagent.agent.options import Target
from kernelagent.agent.search.baselines import autotune
from kernelagent.agent.search.fingerprint import fingerprint
from kernelagent.errors import KernelAgentError, TaskError, UsageError
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import BatchReplay, batch_result, summary_of
from kernelagent.runs.record import Attempt, Run
from kernelagent.runs.result import Replay, result_of
from kernelagent.runs.store import read_run
from kernelagent.sandbox.evaluator import Evaluator, new_seed
from kernelagent.schema.floor import share_of_floor
from kernelagent.schema.verdict import Verdict


def replay(run: Run, target: Target, observer: Observer, *, only_best: bool, new_seeds: bool) -> Replay:
    if not (run.best if only_best else run.arrived):
        raise UsageError(f"{run.folder} has no {'correct candidate' if only_best else 'reply'} to replay.")
    with evaluator_for(run, target) as evaluator:
        return replay_on(run, evaluator, observer, only_best=only_best, new_seeds=new_seeds)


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


def replay_on(run: Run, evaluator: Evaluator, observer: Observer, *, only_best: bool, new_seeds: bool) -> Replay:
    best = run.best
    chosen = [attempt for attempt in run.arrived if attempt is best or not only_best]
    machine = prepare(evaluator, run.task, observer).machine
    if not machine.is_like(run.machine):
        observer.note(f"The run was measured on another machine: {run.machine.name}, PyTorch {run.machine.torch}.")
    autotune(evaluator, run.task, run.settings, observer)
    seen: dict[str, Verdict] = {}
    now = [_judged(run, attempt, evaluator, observer, seen, new_seeds=new_seeds) for attempt in chosen]
    result = result_of(run.model_copy(update={"attempts": now}))
    return Replay(
        **dict(result.model_copy(update={"machine": machine, "usage": run.usage})),
        recorded=[run.attempt(verdict.candidate).result for verdict in result.verdicts],
        changed=[then.id for then, again in zip(chosen, now, strict=True) if _changed(then.result, again.result)],
    )


def _judged(
    run: Run, attempt: Attempt, evaluator: Evaluator, observer: Observer, seen: dict[str, Verdict], *, new_seeds: bool
) -> Attempt:
    """A copy of the attempt, with the verdict that it gets here."""
    code, problem = attempt.code, None
    if attempt.reply:
        answer = answer_in(attempt.reply, run.parent_code(attempt))
        code, problem = answer.code, answer.problem
    if attempt.code not in (None, code):
        observer.note(f"The candidate.py of attempt {attempt.id} is not the code in its reply. The reply is judged.")
    if code is not None and fingerprint(code) not in seen:
        seed = attempt.result.seed if attempt.result and not new_seeds else None
        seen[fingerprint(code)] = evaluator.evaluate(
            run.task,
            code,
            seed if seed is not None and 0 <= seed < 2**53 else new_seed(),
            sanitize=attempt.recheck is not None,
            on_stage=lambda stage: observer.stage(f"Attempt {attempt.id}: {stage}"),
        )
    verdict = Verdict(status="no_code", message=problem or "") if code is None else seen[fingerprint(code)]
    return attempt.model_copy(update={"verdict": verdict.model_copy(update={"candidate": attempt.id}), "recheck": None})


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


def _changed(then: Verdict | None, now: Verdict | None) -> bool:
    """Our own failure, then or now, says nothing of the candidate."""
    statuses = {verdict.status for verdict in (then, now) if verdict}
    return len(statuses) > 1 and "harness_error" not in statuses
