"""When to stop, as a pure function of the record."""

from kernelagent.agent.search.ideas import ideas_of
from kernelagent.agent.search.strategy import (
    is_out_of_replies,
    is_owed_a_turn,
    opening,
    replies_without_gain,
    spent_budget,
    total_attempts,
)
from kernelagent.runs.record import Run, Stop
from kernelagent.schema.floor import share_of_floor
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.verdict import Verdict

NEAR_FLOOR = 0.92
PATIENCE = 12
"""Replies without a gain. A budget of more than four times as many waits for a quarter of it."""


def reason_to_stop(run: Run, files: int | None = None) -> Stop | None:
    """`files` is how many replies there are, if known."""
    if spent := spent_budget(run, run.header.budget):
        return spent
    if not run.pending and _is_at_the_floor(run, total_attempts(run, files)):
        return "floor"
    if not run.pending and _has_stalled(run):
        return "stalled"
    return "replies" if is_out_of_replies(run, files) else None


def _has_stalled(run: Run) -> bool:
    since_renewal = sum(attempt.number > run.header.renewed for attempt in run.answered)
    return min(replies_without_gain(run), since_renewal) >= max(PATIENCE, run.header.budget.attempts // 4)


def _is_at_the_floor(run: Run, total: int) -> bool:
    """Never on a CPU, whose caches and clocks make the measured rates no bound."""
    best = run.best
    if run.machine.kind == "cpu" or not (
        best and best.is_drop_in and best.result and _is_near_floor(run.preparation, best.result)
    ):
        return False
    # A user who asks for more has seen this best, and is not content with it.
    if min(run.untuned(best).number, max((each.number for each in run.answered), default=0)) <= run.header.renewed:
        return False
    # The floor counts the reference's work. Another idea may do less.
    ideas = ideas_of(run)
    return len(ideas) >= opening(total) and not any(is_owed_a_turn(idea, ideas[0]) for idea in ideas)


def _is_near_floor(preparation: Preparation, verdict: Verdict) -> bool:
    """The floor is not believed if the candidate is well below the time for its bytes, or PyTorch is faster still."""
    for profile, timed in zip(preparation.profiles, verdict.by_size, strict=False):
        if not profile:
            return False
        if timed.fastest_ms < 0.8 * (profile.floor.memory_ms + profile.floor.call_ms) or timed.timing.high < 1:
            return False
    return (share_of_floor(preparation, verdict) or 0) >= NEAR_FLOOR
