"""Takes stored replies and candidates to stored verdicts. The same code is judged only once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from kernelagent.agent.constants import with_values
from kernelagent.agent.observer import Observer
from kernelagent.agent.sameness import fingerprint
from kernelagent.agent.threads import side_by_side
from kernelagent.errors import MachineError
from kernelagent.prompts.reply import read_reply
from kernelagent.runs import wording
from kernelagent.runs.record import Attempt, Plan, Run
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator, Stage, new_seed
from kernelagent.sandbox.verdict import Verdict


class Case(NamedTuple):
    label: str
    """Such as `Attempt 003`."""
    code: str
    save: Callable[[Verdict], None]


def take_given(store: Store) -> None:
    run = store.run
    for source in run.header.steering.start_from:
        if not any(attempt.goal == "given" and attempt.code == source for attempt in run.attempts):
            store.save_candidate(Plan(number=run.last_number + 1, round=run.last_round, goal="given"), source)


def judge_waiting(store: Store, evaluator: Evaluator, observer: Observer) -> None:
    """Every attempt that has no verdict on this bench, or only our own failure for one."""

    def save(attempt: Attempt, verdict: Verdict) -> None:
        store.save_verdict(attempt, verdict)
        observer.judged(attempt)

    cases = []
    for attempt in [attempt for attempt in store.run.arrived if not attempt.judged]:
        if attempt.reply:
            answer = read_reply(attempt.reply.text, attempt.reply.cut_off)
            if answer.code is None:
                save(attempt, Verdict(status="no_code", message=answer.problem or ""))
                continue
            store.save_code(attempt, answer.code)
        cases.append(Case(f"Attempt {attempt.id}", attempt.code or "", partial(save, attempt)))
    judge(store.run, cases, evaluator, observer)


def judge(run: Run, cases: Sequence[Case], evaluator: Evaluator, observer: Observer) -> None:
    """New code is judged side by side. The rest then gets the verdict that its twin has."""
    known = _known_verdicts(run)
    new: dict[str, Case] = {}
    for case in cases:
        if fingerprint(case.code) not in known:
            new.setdefault(fingerprint(case.code), case)
    faults: list[MachineError] = []

    def save(case: Case, verdict: Verdict) -> None:
        case.save(verdict)
        if verdict.status == "harness_error":
            faults.append(_our_fault(case.label, verdict))

    def evaluate(case: Case) -> Verdict:
        return evaluator.evaluate(run.task, case.code, new_seed(), quick=True, on_stage=_teller(case.label, observer))

    side_by_side(evaluate, new.values(), judged_at_once(evaluator), save)
    if faults:
        raise faults[0]
    known = _known_verdicts(run)
    for case in cases:
        if new.get(fingerprint(case.code)) is not case:
            case.save(known[fingerprint(case.code)])


def judged_at_once(evaluator: Evaluator) -> int:
    """A task stays on one device, and only that device's slots are safe for its clock."""
    return max(1, evaluator.slots // max(1, evaluator.devices))


def recheck_winner(store: Store, evaluator: Evaluator, observer: Observer) -> None:
    """The best of many measurements is partly luck, so a fresh one is reported. That may change the winner."""
    run = store.run
    while (best := run.best) and best.code and not best.recheck:
        twins = [each for each in run.attempts if each.code and fingerprint(each.code) == fingerprint(best.code)]
        verdict = next((twin.recheck for twin in twins if twin.recheck), None) or judge_again(
            run, f"Attempt {best.id}", best.code, evaluator, observer, sanitize=True
        )
        for twin in twins:
            store.save_recheck(twin, verdict)
        observer.judged(best)


def judge_again(
    run: Run, label: str, code: str, evaluator: Evaluator, observer: Observer, *, sanitize: bool = False
) -> Verdict:
    on_stage = _teller(f"{label}, second check", observer)
    verdict = evaluator.evaluate(run.task, code, new_seed(), sanitize=sanitize, on_stage=on_stage)
    if verdict.status == "harness_error":
        raise _our_fault(label, verdict)
    return verdict


def _teller(label: str, observer: Observer) -> Callable[[Stage], None]:
    return lambda stage: observer.stage(f"{label}: {stage}")


def _known_verdicts(run: Run) -> dict[str, Verdict]:
    """By fingerprint. An attempt's own goes before that of a variant, and an earlier one before a later."""
    return {fingerprint(code): verdict for code, verdict in reversed(list(_judged_code(run)))}


def _judged_code(run: Run) -> Iterator[tuple[str, Verdict]]:
    for attempt in run.attempts:
        if attempt.code is not None and attempt.judged and attempt.result:
            yield attempt.code, _as_twin(attempt.result, f"attempt {attempt.id}")
    for attempt in run.attempts:
        for variant in attempt.variants:
            name = f"attempt {attempt.id} with {wording.constants(variant.constants)}"
            yield with_values(attempt.code or "", variant.constants), _as_twin(variant.result, name)


def _as_twin(verdict: Verdict, name: str) -> Verdict:
    message = f"This is the same code as {name}, so it has the same verdict.\n{verdict.message}"
    return verdict.model_copy(update={"message": message})


def _our_fault(label: str, verdict: Verdict) -> MachineError:
    """Going on would spend tokens on candidates that may not be judged either."""
    return MachineError(f"{label} could not be judged, through no fault of its own. {verdict.message}")
