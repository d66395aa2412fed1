"""Stores a reply that has come, and reads its code."""

from kernelagent.prompts.reply import Answer, read_reply
from kernelagent.runs.exchange import Reply, Usage
from kernelagent.runs.record import Attempt, total_usage
from kernelagent.runs.store import Store


def store_reply(store: Store, attempt: Attempt, reply: Reply) -> None:
    """With the cost of the request's earlier tries."""
    store.save_reply(attempt, reply.model_copy(update={"usage": with_earlier_tries(attempt, reply.usage)}))


def answer_in(reply: Reply, parent: str | None = None) -> Answer:
    answer = read_reply(reply.text, reply.cut_off, parent)
    if reply.blocked and answer.code is None:
        return Answer(text=answer.text, problem="The server's content filter blocked the request or its reply.")
    return answer


def with_earlier_tries(attempt: Attempt, usage: Usage) -> Usage:
    return total_usage([attempt.request.spent, usage]) if attempt.request and attempt.request.spent else usage
