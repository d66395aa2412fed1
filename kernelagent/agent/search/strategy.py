"""What to ask next. It is a pure function of the record, which is all that resuming needs."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelagent.agent.search.ideas import Idea, ideas_of, is_easy_to_repair
from kernelagent.runs.record import Budget, Goal, Plan, Run, Stop

MAX_REPAIRS = 3
COMPETITIVE = 0.8
"""The share of the leader's speed that keeps another idea in the beam. On a plateau, `HOPEFUL` does."""
HOPEFUL = 0.5
PLATEAU = 4
"""Replies without a gain, after which new ideas are opened, if as many attempts are left."""
ROOMY = 12
"""With so many attempts left, rounds are wider and a failure gets one more repair."""
WORTH_REFINING = 1.1
"""Below this speed-up the leader waits for the repairs of other ideas."""


class Move(NamedTuple):
    goal: Goal
    parent: str | None = None
    direction: int = 0
    """The least that it may have."""


def next_round(run: Run, files: int | None = None) -> list[Plan]:
    """The attempts to make, once every earlier one is judged. `files` is how many replies there are, if known."""
    total = total_attempts(run, files)
    left = min(total - len(run.answered), affordable(run))
    usual = 1 if total < 5 else 3 if left >= ROOMY else 2
    width = left if run.header.budget.at_once else min(left, usual if run.answered else opening(total))
    plans: list[Plan] = []
    for move in itertools.islice(_moves(run, total, left, is_last=left == width), width):
        plan = Plan(
            number=run.last_number + len(plans) + 1,
            round=run.last_round + 1,
            width=width,
            goal=move.goal,
            parent=move.parent,
            partner=_partner(run, move, plans),
            direction=_unused_direction(move, [*(each for each in run.attempts if each.code is not None), *plans]),
        )
        plans.append(plan)
    return plans


def _moves(run: Run, total: int, left: int, *, is_last: bool) -> Iterator[Move]:
    """All that could be asked, the most promising first."""
    ideas = ideas_of(run)
    working = [idea for idea in ideas if idea.best]
    moves = {idea: move for idea in ideas if (move := _move_for(idea, left, any_correct=bool(working)))}
    # Another idea needs later rounds to come to anything.
    on_a_plateau = min(replies_without_gain(run), left) >= PLATEAU
    new_ideas = 0 if is_last else max(opening(total) - len(ideas), on_a_plateau and not _just_opened(run))

    def take(chosen: list[Idea]) -> list[Move]:
        return [moves.pop(idea) for idea in chosen if idea in moves]

    if not is_last:
        yield from take([idea for idea in ideas if is_owed_a_turn(idea, ideas[0])])
    yield from take(working[:1])
    yield from take(sorted((idea for idea in ideas if not idea.best), key=_least_repaired))
    yield from [Move("first")] * new_ideas
    yield from take([idea for idea in working[1:] if _is_competitive(idea, working[0], on_a_plateau=on_a_plateau)][:1])
    yield from itertools.repeat(Move("improve", run.best.id) if run.best and working else Move("first"))


def _partner(run: Run, move: Move, plans: list[Plan]) -> str | None:
    """The leader is shown each rival design once. One that is slower as a whole may still have a faster kernel."""
    if run.machine.kind == "cpu" or move.goal != "improve" or not run.best or move.parent != run.best.id:
        return None
    shown = {plan.partner for plan in [*(each for each in run.attempts if each.code is not None), *plans]}
    leader, *others = ideas_of(run)
    rivals = [idea.best.id for idea in others if idea.best and idea.speed >= HOPEFUL * leader.speed]
    return next((id for id in rivals if id not in shown), None)


def _move_for(idea: Idea, left: int, *, any_correct: bool) -> Move | None:
    """Repair its latest failure if that is worth a reply, or else improve its best. None: it is given up."""
    for failure in idea.broken:
        allowed = 1 + is_easy_to_repair(failure) + (left >= ROOMY) if any_correct else MAX_REPAIRS
        if (repairs := idea.repairs(failure)) < allowed:
            # After two small fixes, direction 1 asks for something simpler.
            return Move("repair", failure.id, direction=repairs // 2)
    return Move("improve", idea.best.id) if idea.best else None


def is_owed_a_turn(idea: Idea, leader: Idea) -> bool:
    """It goes before the leader: the user brought it, or it has never run and may well be the better one."""
    if idea.is_given_and_unused:
        return True
    is_unrepaired = idea.best is None and len(idea.attempts) == 1
    return is_unrepaired and (is_easy_to_repair(idea.attempts[0]) or 0 < leader.speedup < WORTH_REFINING)


def _least_repaired(idea: Idea) -> tuple[int, bool]:
    return len(idea.attempts), not is_easy_to_repair(idea.attempts[-1])


def _is_competitive(idea: Idea, leader: Idea, *, on_a_plateau: bool) -> bool:
    return idea.replies_since_best < 2 and idea.speed >= (HOPEFUL if on_a_plateau else COMPETITIVE) * leader.speed


def _just_opened(run: Run) -> bool:
    return any(attempt.goal == "first" and attempt.round == run.last_round for attempt in run.attempts)


def _unused_direction(move: Move, plans: list[Plan]) -> int:
    used = {plan.direction for plan in plans if (plan.goal, plan.parent) == (move.goal, move.parent)}
    return next(direction for direction in itertools.count(move.direction) if direction not in used)


def opening(total: int) -> int:
    """How many ideas a search of so many attempts begins with."""
    return 1 if total < 4 else 2 if total < 8 else 3


def total_attempts(run: Run, files: int | None) -> int:
    return run.header.budget.attempts if files is None else min(run.header.budget.attempts, files)


def replies_without_gain(run: Run) -> int:
    """A gain from tuning is counted to the attempt that was tuned."""
    gained = run.untuned(best).number if (best := run.best) else 0
    return sum(attempt.number > gained for attempt in run.answered)


def affordable(run: Run) -> int:
    """How many more replies the cost limit allows, each taken to cost as much as the dearest yet."""
    budget = run.header.budget
    dearest = max((attempt.reply.usage.cost_usd or 0 for attempt in run.attempts if attempt.reply), default=0)
    if not (budget.max_cost and dearest > 0):
        return budget.attempts
    return math.ceil(min(budget.attempts, max(0, budget.max_cost - (run.usage.cost_usd or 0)) / dearest))


def spent_budget(run: Run, budget: Budget) -> Stop | None:
    if len(run.answered) >= budget.attempts:
        return "attempts"
    if budget.max_cost and (run.usage.cost_usd or 0) >= budget.max_cost:
        return "cost"
    return "minutes" if is_out_of_time(run, budget) else None


def is_out_of_time(run: Run, budget: Budget) -> bool:
    return budget.max_minutes is not None and run.header.seconds >= 60 * budget.max_minutes


def is_out_of_replies(run: Run, files: int | None) -> bool:
    return files is not None and len(run.answered) >= files and not run.pending
