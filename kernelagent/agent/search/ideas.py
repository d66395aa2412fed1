"""The record as the strategy sees it: ideas, each a first try and all that has come of it."""

from dataclasses import dataclass

from kernelagent.agent.search.fingerprint import fingerprint
from kernelagent.runs.record import Attempt, Run, best_of


@dataclass(eq=False)
class Idea:
    attempts: list[Attempt]
    """Those that gave code. A reply without any changes nothing, so what it was asked is asked again."""
    best: Attempt | None
    """Of its drop-ins. A correct candidate that is none counts as a failure here, so that it is repaired."""

    @property
    def speed(self) -> float:
        return speed(self.best)

    @property
    def speedup(self) -> float:
        """Over the best baseline; 0 if it has never been correct."""
        timing = self.best.result.timing if self.best and self.best.result else None
        return timing.speedup if timing else 0

    @property
    def is_given_and_unused(self) -> bool:
        """The user brought it, and no reply has built on it yet."""
        return not any(attempt.asked for attempt in self.attempts)

    @property
    def replies_since_best(self) -> int:
        return sum(attempt.asked and attempt.number > self.best.number for attempt in self.attempts if self.best)

    @property
    def broken(self) -> list[Attempt]:
        """The failures that nothing has followed, and that no better version has overtaken. Fewest repairs first."""
        followed = {attempt.parent for attempt in self.attempts}
        failures = [each for each in self.attempts if not (each.id in followed or each.is_drop_in or each.constants)]
        current = [each for each in failures if self._chain(each)[-1].parent == (self.best.id if self.best else None)]
        return sorted(current, key=lambda each: (self.repairs(each), not is_easy_to_repair(each)))

    def repairs(self, attempt: Attempt) -> int:
        """How many in a row led to this failure."""
        return sum(each.goal == "repair" for each in self._chain(attempt))

    def _chain(self, failure: Attempt) -> list[Attempt]:
        """It and the failures before it, back to the last correct version."""
        chain = [failure]
        for attempt in reversed(self.attempts):
            if attempt.id == chain[-1].parent and not attempt.is_drop_in:
                chain.append(attempt)
        return chain


def ideas_of(run: Run) -> list[Idea]:
    """The leading one first, and then by speed. A first try that repeats earlier code is no idea."""
    roots: dict[str | None, str] = {}
    members: dict[str, list[Attempt]] = {}
    best, seen = run.best, set()
    for attempt in run.attempts:
        if attempt.code is None or not attempt.judged:
            continue
        if attempt.goal != "first" or fingerprint(attempt.code) not in seen or attempt is best:
            roots[attempt.id] = roots.get(attempt.parent, attempt.id)
            members.setdefault(roots[attempt.id], []).append(attempt)
        seen.add(fingerprint(attempt.code))
    ideas = [Idea(each, _best_drop_in(each, best)) for each in members.values()]
    return sorted(ideas, key=lambda idea: (idea.best is not best, -idea.speed))


def _best_drop_in(attempts: list[Attempt], leader: Attempt | None) -> Attempt | None:
    best = leader if any(each is leader for each in attempts) else best_of(attempts)
    return best if best and best.is_drop_in else None


def speed(attempt: Attempt | None) -> float:
    """Calls a millisecond, by its own time; 0 if it is not correct."""
    time_ms = attempt.result.fastest_ms if attempt and attempt.result else None
    return 1 / time_ms if time_ms else 0


def is_easy_to_repair(attempt: Attempt) -> bool:
    """A compiler or a drop-in's experiment says just what is wrong."""
    return attempt.result is not None and attempt.result.status in ("build_error", "ok")
