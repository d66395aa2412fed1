"""Gets the replies to a round's stored requests, and stores each before anything else happens."""

from collections.abc import Iterator

from kernelagent.agent.llm.arrival import answer_in, store_reply, with_earlier_tries
from kernelagent.agent.llm.interface import LLM, ContextOverflow, OutOfMoney, OutOfReplies, OutOfTime, Pending, spent_on
from kernelagent.agent.observer import Observer
from kernelagent.agent.search.clock import Clock
from kernelagent.agent.search.requests import length, note_omissions, requests_for
from kernelagent.agent.search.strategy import affordable
from kernelagent.agent.search.threads import side_by_side
from kernelagent.errors import UsageError
from kernelagent.runs.exchange import Reply, Request, Usage
from kernelagent.runs.record import Attempt, Run, Stop
from kernelagent.runs.store import Store

CUT_OFFS_TO_WARN = 2
"""Among the last three replies."""
MAX_THREADS = 8
_STOPS: dict[type[Exception], Stop] = {
    Pending: "waiting",
    OutOfMoney: "cost",
    OutOfTime: "minutes",
    OutOfReplies: "replies",
}


def ask_pending(store: Store, llm: LLM, clock: Clock, observer: Observer, fresh: list[Attempt]) -> Stop | None:
    """Says why a reply did not come, if one did not. `fresh` are the requests that no earlier process has stored."""
    run = store.run
    stops: dict[str, Stop | None] = {}
    while wave := _next_wave(run, [attempt for attempt in run.pending if attempt.id not in stops]):
        if not (run.header.endpoint and run.header.endpoint.offline):
            ids = ", ".join(attempt.id for attempt in wave)
            observer.stage(f"Waiting for the {'replies' if wave[1:] else 'reply'} to {ids}")
        side_by_side(
            lambda attempt: _ask(store, attempt, llm, clock, observer),
            wave,
            min(len(wave), MAX_THREADS),
            lambda attempt, stop: stops.update({attempt.id: stop}),
        )
    if advice := _cut_off_advice(run):
        observer.note(advice)
    stop = next((stop for stop in _STOPS.values() if stop in stops.values()), None)
    # A round that has begun is kept whole for a resume, unless its files have run out.
    if stop == "replies" or (stop != "waiting" and not any(attempt.reply for attempt in fresh)):
        for attempt in reversed([attempt for attempt in fresh if not attempt.reply]):
            store.withdraw(attempt)
    return stop


def drop_unfinished_round(store: Store) -> None:
    """A kill came while its requests were being stored. None of them was sent, so it is planned again."""
    pending = store.run.pending
    is_begun = any(attempt.round == pending[0].round for attempt in store.run.answered if pending)
    if pending and not is_begun and len(pending) < pending[0].width:
        for attempt in reversed(pending):
            store.withdraw(attempt)


def _next_wave(run: Run, unasked: list[Attempt]) -> list[Attempt]:
    """As many as the budget allows at once. Under a cost limit the run's first goes alone, to learn the price."""
    budget = run.header.budget
    room = min(budget.attempts - len(run.answered) - (len(run.pending) - len(unasked)), affordable(run))
    knows_price = any(attempt.reply and not attempt.reply.blocked for attempt in run.attempts)
    return unasked[: max(0, min(room, 1) if budget.max_cost and not knows_price else room)]


def _ask(store: Store, attempt: Attempt, llm: LLM, clock: Clock, observer: Observer) -> Stop | None:
    """Runs in a thread of its own, which Ctrl-C does not reach, and touches no other attempt."""
    stored = attempt.request
    assert stored
    for request in _ever_shorter(store.run, attempt, stored):
        if request is not stored:
            observer.note("A request did not fit the model's context, so a shorter one is tried.")
            _reword(store, attempt, request)
            note_omissions(store.run, attempt, request, observer)
        try:
            with store.room_for_reply(attempt):
                store_reply(store, attempt, _whole_reply(store, attempt, llm, clock))
        except ContextOverflow as overflow:
            cause = str(overflow)
        except tuple(_STOPS) as reason:
            return next(stop for kind, stop in _STOPS.items() if isinstance(reason, kind))
        else:
            return None
    _reword(store, attempt, stored)  # For a resume with a larger context.
    raise UsageError(
        f"Even the shortest request does not fit the model's context. {cause} "
        "Use a model or server with a larger one, and raise --context if you set it."
    )


def _whole_reply(store: Store, attempt: Attempt, llm: LLM, clock: Clock) -> Reply:
    """One that a limit of the server's cut off is asked for again with more room, while the budget lasts."""
    reply = _complete(store, attempt, llm, clock)
    while reply.limit_raised and answer_in(reply).cut_off and _can_pay(store.run, attempt, reply):
        _add_spent(store, attempt, reply.usage)
        try:
            reply = _complete(store, attempt, llm, clock)
        except (OutOfMoney, OutOfTime):
            # It is the attempt's reply after all, so that the run's cost shows it. Its usage is with the request.
            return reply.model_copy(update={"usage": Usage(cost_usd=reply.usage.cost_usd and 0)})
    return reply


def _complete(store: Store, attempt: Attempt, llm: LLM, clock: Clock) -> Reply:
    assert attempt.request
    try:
        return llm.complete(attempt.request, clock.seconds_left)
    except Exception as error:
        if spent := spent_on(error):
            _add_spent(store, attempt, spent)
        raise


def _can_pay(run: Run, attempt: Attempt, reply: Reply) -> bool:
    """The round's other requests are taken to have cost as much by now."""
    so_far = len(run.pending) * (with_earlier_tries(attempt, reply.usage).cost_usd or 0)
    return not run.header.budget.max_cost or (run.usage.cost_usd or 0) + so_far < run.header.budget.max_cost


def _add_spent(store: Store, attempt: Attempt, usage: Usage) -> None:
    assert attempt.request
    store.replace_request(attempt, attempt.request.model_copy(update={"spent": with_earlier_tries(attempt, usage)}))


def _reword(store: Store, attempt: Attempt, request: Request) -> None:
    assert attempt.request
    store.replace_request(attempt, request.model_copy(update={"spent": attempt.request.spent}))


def _ever_shorter(run: Run, attempt: Attempt, stored: Request) -> Iterator[Request]:
    yield stored
    yield from (request for request in requests_for(run, attempt) if length(request) < length(stored))


def _cut_off_advice(run: Run) -> str | None:
    latest = [attempt.reply for attempt in run.answered[-3:] if attempt.reply and not attempt.reply.blocked]
    if sum(answer_in(reply).cut_off for reply in latest) < CUT_OFFS_TO_WARN:
        return None
    limit = run.header.endpoint.max_tokens if run.header.endpoint else None
    return (
        f"Replies keep being cut off. Raise --max-tokens (now {limit or 'left to the server'}), and the server's "
        "context if that is the limit; or lower --reasoning-effort."
    )
