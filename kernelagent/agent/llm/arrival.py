"""Stores a reply that has come."""

from kernelagent.prompts.prompt import BLOCKED
from kernelagent.prompts.reply import read_reply
from kernelagent.runs.exchange import Reply, Usage
from kernelagent.runs.record import Attempt, total_usage
from kernelagent.runs.store import Store
from kernelagent.schema.verdict import Verdict


def store_reply(store: Store, attempt: Attempt, reply: Reply) -> None:
    """With the cost of the request's earlier tries. One that a filter left without code needs no judging."""
    store.save_reply(attempt, reply.model_copy(update={"usage": with_earlier_tries(attempt, reply.usage)}))
    if reply.blocked and read_reply(reply.text, reply.cut_off).code is None:
        store.save_verdict(attempt, Verdict(status="no_code", message=BLOCKED))


def with_earlier_tries(attempt: Attempt, usage: Usage) -> Usage:
    return total_usage([attempt.request.spent, usage]) if attempt.request and attempt.request.spent else usage
