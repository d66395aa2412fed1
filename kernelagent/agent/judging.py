"""Takes stored replies to stored verdicts."""

from kernelagent.agent.observer import Observer
from kernelagent.errors import MachineError
from kernelagent.prompts.reply import read_reply
from kernelagent.runs.record import Attempt, Run
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator, new_seed
from kernelagent.sandbox.verdict import Verdict


def judge_waiting(store: Store, evaluator: Evaluator, observer: Observer) -> None:
    """Every reply that has no verdict on this bench, or only our own failure for one."""
    for attempt in store.run.answered:
        if not attempt.judged:
            verdict = _verdict(store, attempt, evaluator, observer)
            store.save_verdict(attempt, verdict)
            observer.judged(attempt)
            _stop_at_our_fault(attempt, verdict)


def recheck_winner(store: Store, evaluator: Evaluator, observer: Observer) -> None:
    """The best of many measurements is partly luck, so a fresh one is reported. That may change the winner."""
    run = store.run
    while (best := run.best) and best.code and not best.recheck:
        verdict = run.first_with(best.code).recheck or _evaluate(run, best, evaluator, observer, again=True)
        _stop_at_our_fault(best, verdict)
        for twin in run.attempts:
            if twin.code == best.code:
                store.save_recheck(twin, verdict)
        observer.judged(best)


def _verdict(store: Store, attempt: Attempt, evaluator: Evaluator, observer: Observer) -> Verdict:
    assert attempt.reply
    answer = read_reply(attempt.reply.text, attempt.reply.cut_off)
    if answer.code is None:
        return Verdict(status="no_code", message=answer.problem or "")
    store.save_code(attempt, answer.code)
    twin = store.run.first_with(answer.code)
    if twin.judged and twin.result:
        message = f"This is the same code as attempt {twin.id}, so it has the same verdict.\n{twin.result.message}"
        return twin.result.model_copy(update={"message": message})
    return _evaluate(store.run, attempt, evaluator, observer)


def _evaluate(run: Run, attempt: Attempt, evaluator: Evaluator, observer: Observer, *, again: bool = False) -> Verdict:
    assert attempt.code
    label = f"Attempt {attempt.id}{', second check' * again}"
    return evaluator.evaluate(
        run.task, attempt.code, new_seed(), sanitize=again, on_stage=lambda stage: observer.stage(f"{label}: {stage}")
    )


def _stop_at_our_fault(attempt: Attempt, verdict: Verdict) -> None:
    """Going on would spend tokens on candidates that may not be judged either."""
    if verdict.status == "harness_error":
        raise MachineError(f"Attempt {attempt.id} could not be judged, through no fault of its own. {verdict.message}")
