"""Tuning without tokens: tries other values for the constants that a correct candidate declares."""

from kernelagent.agent.observer import Observer
from kernelagent.agent.search.clock import Clock
from kernelagent.agent.search.constants import constants_in, with_values
from kernelagent.agent.search.fingerprint import fingerprint
from kernelagent.agent.search.ideas import speed
from kernelagent.agent.search.judging import Case, hold_matches, judge, judge_again, judged_at_once
from kernelagent.runs import ranking, wording
from kernelagent.runs.record import Attempt, Plan, Run, Stop, SweepPoint
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.verdict import Ratio, Verdict

NEARLY_LEADING = 0.9
MARGIN = 1.02
"""An interval knows only the noise within one process, so a sweep has to gain this much in all."""
_NO_GAIN = Ratio(speedup=1, low=1, high=1)


def tune(store: Store, evaluator: Evaluator, clock: Clock, observer: Observer, *, last: bool) -> Stop | None:
    """Before the `last` round only the leader is swept, and half of the budget is kept for the code that wins.

    Gives "minutes" if time cut a sweep short, so that a resume with more of it knows that there is work left.
    """
    run, budget = store.run, store.run.header.budget.variants
    for attempt in _contenders(run, NEARLY_LEADING if last else None):
        others = sum(len(other.variants) for other in run.attempts if other is not attempt)
        allowance = budget - others if last else min(budget // 4, budget // 2 - others)
        sweep = _Sweep(store, attempt, evaluator, clock, observer)
        if winner := sweep.climb(allowance):
            sweep.keep(winner)
            hold_matches(store, evaluator, observer)
        if sweep.is_cut_short:
            return "minutes"
    return None


def _contenders(run: Run, share: float | None) -> list[Attempt]:
    """The leader, and those with this share of its speed. A sweep that gave one of them is taken further."""
    if not (best := run.best):
        return []
    peers = [attempt for attempt in run.attempts if attempt.is_drop_in == best.is_drop_in]
    near = [attempt for attempt in peers if share and speed(attempt) >= share * speed(best)]
    origins = map(run.untuned, [best, *sorted(near, key=speed, reverse=True)])
    return list({attempt.id: attempt for attempt in origins if attempt.is_correct}.values())


def is_clearly_faster(gain: Ratio, than: Ratio) -> bool:
    return gain.low > than.high and gain.speedup >= MARGIN * than.speedup


class _Sweep:
    """It goes by the stored variants alone: after a kill it takes the same path, and finds their verdicts there."""

    def __init__(self, store: Store, attempt: Attempt, evaluator: Evaluator, clock: Clock, observer: Observer) -> None:
        self._store, self._attempt, self._code = store, attempt, attempt.code or ""
        self._evaluator, self._clock, self._observer = evaluator, clock, observer
        self.is_cut_short = False

    def climb(self, allowance: int) -> SweepPoint | None:
        """One constant after another, each with the best values so far for the rest.

        Small gains are kept on the way, since in a candidate of several kernels each constant moves only one.
        """
        leader: SweepPoint | None = None
        inherited = self._swept_in_ancestors()
        for name, constant in sorted(constants_in(self._code).items(), key=lambda item: item[0] in inherited):
            settings = [(leader.constants if leader else {}) | {name: value} for value in constant.others]
            self._try(settings, allowance)
            to_beat = self._gain(leader.verdict) if leader else _NO_GAIN
            tried = [variant for variant in self._attempt.variants if variant.constants in settings]
            faster = [variant for variant in tried if self._gain(variant.verdict).low > to_beat.speedup]
            leader = max(faster, key=lambda variant: self._gain(variant.verdict).speedup, default=leader)
        return leader if leader and is_clearly_faster(self._gain(leader.verdict), _NO_GAIN) else None

    def _swept_in_ancestors(self) -> set[str]:
        """Those constants have had their turn, and their best values were handed down."""
        names, parent = set[str](), self._attempt.parent
        for attempt in reversed(self._store.run.attempts):
            if attempt.id == parent:
                names.update(name for variant in attempt.variants for name in variant.constants)
                parent = attempt.parent
        return names

    def keep(self, winner: SweepPoint) -> None:
        """The fastest of several is partly lucky, so it has to win once more."""
        run, attempt, code = self._store.run, self._attempt, with_values(self._code, winner.constants)
        if any(other.code and fingerprint(other.code) == fingerprint(code) for other in run.attempts):
            return
        if not winner.recheck:
            label = f"{self._label(winner.constants)}, second check"
            again = judge_again(run, label, code, self._evaluator, self._observer, rival=attempt)
            winner = winner.model_copy(update={"recheck": again})
            self._store.save_variant(attempt, winner)
        tuned = [other for other in run.attempts if other is not attempt and run.untuned(other) is attempt]
        to_beat = [_NO_GAIN, *(self._gain(other.verdict) for other in tuned if other.is_correct and other.verdict)]
        if all(is_clearly_faster(self._gain(winner.result), each) for each in to_beat):
            plan = Plan(
                number=run.last_number + 1,
                round=run.last_round,
                goal="tune",
                parent=attempt.id,
                constants=winner.constants,
            )
            kept = self._store.save_candidate(plan, code)
            self._store.save_verdict(kept, winner.result)
            self._observer.judged(kept)

    def _gain(self, verdict: Verdict) -> Ratio:
        """Over the attempt that is swept, with which each variant takes turns. 0 if it is not correct."""
        loses_a_property = self._attempt.is_drop_in and verdict.drop_in is False
        if verdict.status != "ok" or loses_a_property or not self._attempt.result:
            return Ratio(speedup=0, low=0, high=0)
        matches = (match for match in verdict.matches if match.against == self._attempt.id)
        return next(matches, None) or ranking.estimate(verdict, self._attempt.result)

    def _try(self, settings: list[dict[str, str]], allowance: int) -> None:
        tried = [variant.constants for variant in self._attempt.variants]
        new = [values for values in settings if values not in tried][: max(0, allowance - len(tried))]
        cases, step = [self._case(values) for values in new], judged_at_once(self._evaluator)
        for start in range(0, len(cases), step):
            if self._clock.is_up:
                self.is_cut_short = True
                return
            judge(self._store.run, cases[start : start + step], self._attempt, self._evaluator, self._observer)

    def _case(self, values: dict[str, str]) -> Case:
        def save(verdict: Verdict) -> None:
            if verdict.status != "harness_error":
                self._store.save_variant(self._attempt, SweepPoint(constants=values, verdict=verdict))

        return Case(self._label(values), with_values(self._code, values), save)

    def _label(self, values: dict[str, str]) -> str:
        return f"Attempt {self._attempt.id} with {wording.constants(values)}"
