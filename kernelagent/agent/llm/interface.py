"""The seam between the search and whatever writes the replies."""

from typing import Protocol

from kernelagent.runs.exchange import Reply, Request, Usage


class OutOfReplies(Exception):
    """A source of stored replies has none for this request."""


class Pending(Exception):
    """The reply is being written elsewhere, and has not come yet. The request stays stored."""


class ContextOverflow(Exception):
    """The request does not fit the model's context. A shorter one might."""


class OutOfTime(Exception):
    """The caller's time ran out before the reply was complete."""


class OutOfMoney(Exception):
    """The cost budget that this run shares with others is spent."""


def note_spent(error: Exception, usage: Usage) -> None:
    """The request that ends in `error` was billed all the same."""
    vars(error)["spent"] = usage


def spent_on(error: Exception) -> Usage | None:
    return vars(error).get("spent")


class LLM(Protocol):
    @property
    def limit(self) -> int | None:
        """If it has only so many replies, the last `Request.number` that it can answer."""

    def complete(self, request: Request, seconds: float | None = None) -> Reply:
        """The reply, within `seconds` if given. May be called from several threads.

        Raises one of this module's exceptions, `UsageError` for a wrong key, model or setting, and `EndpointError`
        when there is no credit or the retries are spent. `spent_on` tells what the request has cost by then.
        """
