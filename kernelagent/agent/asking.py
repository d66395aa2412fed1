"""Gets one reply, and stores it before anything else happens."""

from kernelagent.agent.llm import LLM, ContextOverflow, OutOfMoney, OutOfReplies, OutOfTime
from kernelagent.agent.observer import Observer
from kernelagent.agent.strategy import requests_for
from kernelagent.errors import UsageError
from kernelagent.prompts.reply import read_reply
from kernelagent.runs.exchange import Request
from kernelagent.runs.record import Plan, Run
from kernelagent.runs.store import Store

CHARACTERS_PER_TOKEN = 3
CUT_OFFS_TO_WARN = 2


def ask(store: Store, plan: Plan, llm: LLM, seconds: float | None, observer: Observer) -> None:
    observer.stage(f"Attempt {plan.id}: waiting for the reply")
    for request in _leaving_room(requests_for(store.run, plan), store.run):
        attempt = store.save_request(plan, request)
        try:
            with store.room_for_reply(attempt):
                store.save_reply(attempt, llm.complete(request, seconds))
        except ContextOverflow as overflow:
            cause = str(overflow)
            observer.note("A request did not fit the model's context, so a shorter one is tried.")
        except (OutOfMoney, OutOfReplies, OutOfTime):
            store.withdraw(attempt)
            raise
        else:
            if advice := _cut_off_advice(store.run):
                observer.note(advice)
            return
    raise UsageError(
        f"Even the shortest request does not fit the model's context. {cause} "
        "Use a model or server with a larger one, and raise --context if you set it."
    )


def _leaving_room(requests: list[Request], run: Run) -> list[Request]:
    """Those that leave a good part of a known context to the reply, or else the shortest."""
    endpoint = run.header.endpoint
    if not (endpoint and endpoint.context):
        return requests
    room = CHARACTERS_PER_TOKEN * (
        endpoint.context - min(endpoint.max_tokens or endpoint.context, endpoint.context // 2)
    )
    fitting = [request for request in requests if sum(len(message.content) for message in request.messages) <= room]
    return fitting or requests[-1:]


def _cut_off_advice(run: Run) -> str | None:
    latest = [attempt.reply for attempt in run.answered[-CUT_OFFS_TO_WARN:] if attempt.reply]
    if sum(read_reply(reply.text, reply.cut_off).cut_off for reply in latest) < CUT_OFFS_TO_WARN:
        return None
    limit = run.header.endpoint.max_tokens if run.header.endpoint else None
    return (
        f"Replies keep being cut off. Raise --max-tokens (now {limit or 'left to the server'}), and the server's "
        "context if that is the limit; or lower --reasoning-effort."
    )
