"""Judges a run's stored replies again, here. It writes nothing."""

from pathlib import Path

from kernelagent.agent.evaluators import evaluator_for, prepare
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Target
from kernelagent.errors import UsageError
from kernelagent.prompts.reply import read_reply
from kernelagent.runs.record import Attempt, Run, fastest
from kernelagent.runs.result import Replay, result_of
from kernelagent.runs.store import read_run
from kernelagent.sandbox.evaluator import Evaluator, new_seed
from kernelagent.sandbox.verdict import Verdict


def replay(path: Path, target: Target, observer: Observer, *, only_best: bool, new_seeds: bool) -> Replay:
    run = read_run(path)
    if not (run.best if only_best else run.answered):
        raise UsageError(f"{path} has no {'correct candidate' if only_best else 'reply'} to replay.")
    with evaluator_for(run, target) as evaluator:
        return replay_on(run, evaluator, observer, only_best=only_best, new_seeds=new_seeds)


def replay_on(run: Run, evaluator: Evaluator, observer: Observer, *, only_best: bool, new_seeds: bool) -> Replay:
    chosen = [attempt for attempt in run.answered if attempt is run.best or not only_best]
    machine = prepare(evaluator, run.task, observer).machine
    if machine != run.machine:
        observer.note(f"The run was measured on another machine: {run.machine.name}, PyTorch {run.machine.torch}.")
    seen: dict[str, Verdict] = {}
    verdicts = [_judge(run, attempt, evaluator, observer, seen, new_seeds=new_seeds) for attempt in chosen]
    now = result_of(run).model_copy(update={"machine": machine, "attempts": verdicts, "best": fastest(verdicts)})
    return Replay(
        **dict(now),
        recorded=[attempt.result for attempt in chosen],
        changed=[attempt.id for attempt, verdict in zip(chosen, verdicts, strict=True) if _changed(attempt, verdict)],
    )


def _judge(
    run: Run, attempt: Attempt, evaluator: Evaluator, observer: Observer, seen: dict[str, Verdict], *, new_seeds: bool
) -> Verdict:
    assert attempt.reply
    answer = read_reply(attempt.reply.text, attempt.reply.cut_off)
    if attempt.code not in (None, answer.code):
        observer.note(f"The candidate.py of attempt {attempt.id} is not the code in its reply. The reply is judged.")
    if answer.code is None:
        return Verdict(candidate=attempt.id, status="no_code", message=answer.problem or "")
    if answer.code not in seen:
        seed = attempt.result.seed if attempt.result and not new_seeds else None
        seen[answer.code] = evaluator.evaluate(
            run.task,
            answer.code,
            seed if seed is not None and 0 <= seed < 2**53 else new_seed(),
            sanitize=attempt.recheck is not None,
            on_stage=lambda stage: observer.stage(f"Attempt {attempt.id}: {stage}"),
        )
    return seen[answer.code].model_copy(update={"candidate": attempt.id})


def _changed(attempt: Attempt, now: Verdict) -> bool:
    """Our own failure, then or now, says nothing of the candidate."""
    then = attempt.result
    return then is not None and then.status != now.status and "harness_error" not in (then.status, now.status)
