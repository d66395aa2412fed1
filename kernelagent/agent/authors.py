"""Opens the LLM that the options ask for."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelagent.agent.llm.endpoint.accounting import price_known
from kernelagent.agent.llm.endpoint.context import check_fits
from kernelagent.agent.llm.endpoint.settings import Connection, resolve, resolve_offline
from kernelagent.agent.llm.interface import LLM, OutOfReplies, Pending
from kernelagent.agent.llm.offline.inbox import Inbox
from kernelagent.agent.llm.offline.results import holds_results
from kernelagent.agent.llm.stored_replies import StoredReplies
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author
from kernelagent.errors import UsageError
from kernelagent.runs.exchange import EndpointSettings, Reply, Request
from kernelagent.runs.record import Budget


class NoReplies:
    """For a run that has nothing left to ask, and so needs neither a model nor a key."""

    limit = 0

    def complete(self, request: Request, seconds: float | None = None) -> Reply:
        raise OutOfReplies


class Offline:
    """It never answers: the replies that have come are put into the run before its search goes on."""

    limit = None

    def __init__(self, context: int | None) -> None:
        self._context = context

    def complete(self, request: Request, seconds: float | None = None) -> Reply:
        check_fits(request, self._context)
        raise Pending


def open_inbox(author: Author, stored: EndpointSettings | None, observer: Observer) -> Inbox | None:
    """The replies to offline requests, if that is what `author` brings."""
    if not (author.replies and author.is_offline(stored)):
        return None
    return Inbox(author.replies, resolve_offline(author.endpoint, stored), observer)


@contextmanager
def open_llm(
    author: Author, budget: Budget, observer: Observer, stored: EndpointSettings | None = None, *, patient: bool = False
) -> Iterator[tuple[LLM, EndpointSettings | None]]:
    """The LLM, and the settings that the run records."""
    if author.is_offline(stored):
        connection = _priced(resolve_offline(author.endpoint, stored), budget)
        yield Offline(connection.settings.context), connection.settings
    elif author.replies:
        if holds_results(author.replies):
            raise UsageError(
                f"{author.replies} holds replies to offline requests. Give it to `kernelagent resume` for the run or "
                "batch that wrote them, with --offline if that has used an endpoint since."
            )
        if author.endpoint != EndpointSettings():
            observer.note("The replies come from files, so the endpoint's options have no effect.")
        yield StoredReplies(author.replies), stored
    else:
        connection = _priced(resolve(author.endpoint, stored), budget)
        from kernelagent.agent.llm.endpoint.client import Endpoint  # The openai package is slow to import.

        with Endpoint(connection, on_text=observer.writing, on_retry=observer.note, patient=patient) as endpoint:
            yield endpoint, connection.settings


def _priced(connection: Connection, budget: Budget) -> Connection:
    if budget.max_cost and not price_known(connection):
        raise UsageError(
            f"--max-cost cannot be kept, because the price of {connection.settings.model or 'the model'} is not known. "
            "Set KERNELAGENT_PRICES to the dollars per million input and output tokens, such as 0.5,2."
        )
    return connection
