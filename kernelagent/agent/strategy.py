"""What to ask next, and when to stop. All are pure functions of the record, which is all that resuming needs."""

import itertools

from kernelagent.prompts.prompt import Brief, Tried, prompts_for
from kernelagent.runs.exchange import Message, Request
from kernelagent.runs.record import Budget, Goal, Plan, Run, Stop

MAX_REPAIRS = 3
"""In a row. An idea that is still broken after these is given up."""


def next_round(run: Run) -> list[Plan]:
    """The attempts to make, once every answered one is judged."""
    goal, parent = _next_goal(run)
    last_round = max((attempt.round for attempt in run.answered), default=0)
    last_number = max((attempt.number for attempt in run.answered), default=0)
    return [Plan(number=last_number + 1, round=last_round + 1, goal=goal, parent=parent)]


def _next_goal(run: Run) -> tuple[Goal, str | None]:
    # A reply without code changes nothing: what it was asked is asked again.
    coded = [attempt for attempt in run.attempts if attempt.code]
    repairs = len(list(itertools.takewhile(lambda attempt: attempt.goal == "repair", reversed(coded))))
    if coded and coded[-1].result and coded[-1].result.status != "ok" and repairs < MAX_REPAIRS:
        return "repair", coded[-1].id
    return ("improve", run.best.id) if run.best else ("first", None)


def requests_for(run: Run, plan: Plan) -> list[Request]:
    """The request for `plan`, then ever shorter ones for when it does not fit the model's context."""
    earlier = [
        Tried(id=attempt.id, code=attempt.code, verdict=attempt.result)
        for attempt in run.attempts
        if attempt.round < plan.round and attempt.judged and attempt.result
    ]
    brief = Brief(
        task=run.task,
        settings=run.settings,
        machine=run.machine,
        preparation=run.preparation,
        earlier=earlier,
        parent=next((tried for tried in earlier if tried.id == plan.parent), None),
    )
    conversations = [
        [Message(role="system", content=prompt.system), Message(role="user", content=prompt.user)]
        for prompt in prompts_for(brief)
    ]
    return [Request(id=plan.id, number=plan.number, messages=messages) for messages in conversations]


def spent_budget(run: Run, budget: Budget) -> Stop | None:
    if len(run.answered) >= budget.attempts:
        return "attempts"
    if budget.max_cost and (run.usage.cost_usd or 0) >= budget.max_cost:
        return "cost"
    if budget.max_minutes and run.header.seconds >= 60 * budget.max_minutes:
        return "minutes"
    return None
