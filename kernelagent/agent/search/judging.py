"""Takes stored replies and candidates to stored verdicts. The same code is judged only once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from kernelagent.agent.llm.arrival import answer_in
from kernelagent.agent.observer import Observer
from kernelagent.agent.search.baselines import autotune_run
from kernelagent.agent.search.constants import with_values
from kernelagent.agent.search.fingerprint import fingerprint
from kernelagent.agent.search.threads import side_by_side
from kernelagent.errors import MachineError
from kernelagent.runs import ranking, wording
from kernelagent.runs.record import Attempt, Plan, Run, entries
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator, Rival, new_seed
from kernelagent.schema.verdict import Match, Verdict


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

    cases, has_replies = [], False
    for attempt in [attempt for attempt in store.run.arrived if not attempt.judged]:
        if attempt.reply:
            answer = answer_in(attempt.reply, store.run.parent_code(attempt))
            if answer.code is None:
                save(attempt, Verdict(status="no_code", message=answer.problem or ""))
                continue
            store.save_code(attempt, answer.code)
            has_replies = True
        cases.append(Case(f"Attempt {attempt.id}", attempt.code or "", partial(save, attempt)))
    if has_replies:  # The user's own candidates come before the first request, which does not wait for this.
        autotune_run(store, evaluator, observer)
    step = judged_at_once(evaluator)
    for start in range(0, len(cases), step):
        judge(store.run, cases[start : start + step], store.run.best, evaluator, observer)
    hold_matches(store, evaluator, observer)


def judge(run: Run, cases: Sequence[Case], rival: Attempt | None, evaluator: Evaluator, observer: Observer) -> None:
    """New code is judged side by side, each in turns with the `rival`. The rest gets the verdict of its twin."""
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
        return _evaluate(run, case.label, case.code, evaluator, observer, rival=rival, quick=True)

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


def hold_matches(store: Store, evaluator: Evaluator, observer: Observer) -> None:
    """Between those that have not met, as when two were judged side by side."""
    run = store.run
    while due := ranking.match_due(entries(run.attempts)):
        challenger, leader = map(run.attempt, due)
        assert challenger.verdict and challenger.code and leader.code
        matches = [Match(against=leader.id, speedup=1, low=1, high=1)]
        if fingerprint(challenger.code) != fingerprint(leader.code):
            label = f"Attempt {challenger.id} against {leader.id}"
            verdict = judge_again(run, label, challenger.code, evaluator, observer, rival=leader, quick=True)
            if verdict.status != "ok":
                store.save_recheck(challenger, verdict)
                observer.judged(challenger)
                continue
            matches = verdict.matches
        matches = [*challenger.verdict.matches, *matches]
        store.save_verdict(challenger, challenger.verdict.model_copy(update={"matches": matches}))


def judge_again(
    run: Run, label: str, code: str, evaluator: Evaluator, observer: Observer, rival: Attempt | None = None, **how: Any
) -> Verdict:
    verdict = _evaluate(run, label, code, evaluator, observer, rival, **how)
    if verdict.status == "harness_error":
        raise _our_fault(label, verdict)
    return verdict


def _evaluate(
    run: Run, label: str, code: str, evaluator: Evaluator, observer: Observer, rival: Attempt | None, **how: Any
) -> Verdict:
    """A correct candidate's verdict has a match against the `rival`: an estimate, if the two could not meet."""
    opponent = Rival(source=rival.code, verdict=rival.result) if rival and rival.code and rival.result else None
    verdict = evaluator.evaluate(
        run.task, code, new_seed(), rival=opponent, on_stage=lambda stage: observer.stage(f"{label}: {stage}"), **how
    )
    if not (rival and opponent and verdict.status == "ok"):
        return verdict
    ratio = verdict.matches[0] if verdict.matches else ranking.estimate(verdict, opponent.verdict)
    return verdict.model_copy(
        update={"matches": [Match(against=rival.id, speedup=ratio.speedup, low=ratio.low, high=ratio.high)]}
    )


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
