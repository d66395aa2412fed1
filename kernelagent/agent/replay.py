"""Judges a run's stored replies and candidates again, here. It writes nothing."""

from pathlib import Path

from kernelagent.agent.evaluators import evaluator_for, prepare
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Target
from kernelagent.agent.search.baselines import autotune
from kernelagent.agent.search.fingerprint import fingerprint
from kernelagent.errors import UsageError
from kernelagent.prompts.reply import read_reply
from kernelagent.runs.record import Attempt, Run
from kernelagent.runs.result import Replay, result_of
from kernelagent.runs.store import read_run
from kernelagent.sandbox.evaluator import Evaluator, new_seed
from kernelagent.schema.verdict import Verdict


def replay(path: Path, target: Target, observer: Observer, *, only_best: bool, new_seeds: bool) -> Replay:
    run = read_run(path)
    if not (run.best if only_best else run.arrived):
        raise UsageError(f"{path} has no {'correct candidate' if only_best else 'reply'} to replay.")
    with evaluator_for(run, target) as evaluator:
        return replay_on(run, evaluator, observer, only_best=only_best, new_seeds=new_seeds)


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
        answer = read_reply(attempt.reply.text, attempt.reply.cut_off)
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


def _changed(then: Verdict | None, now: Verdict | None) -> bool:
    """Our own failure, then or now, says nothing of the candidate."""
    statuses = {verdict.status for verdict in (then, now) if verdict}
    return len(statuses) > 1 and "harness_error" not in statuses
