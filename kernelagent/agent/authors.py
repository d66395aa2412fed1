"""Opens the LLM that the options ask for."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelagent.agent.endpoint.settings import resolve
from kernelagent.agent.llm import LLM, OutOfReplies
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author
from kernelagent.agent.stored_replies import StoredReplies
from kernelagent.errors import UsageError
from kernelagent.runs.exchange import EndpointSettings, Reply, Request
from kernelagent.runs.record import Budget


class NoReplies:
    """For a run that has nothing left to ask, and so needs neither a model nor a key."""

    def complete(self, request: Request, seconds: float | None = None) -> Reply:
        raise OutOfReplies


@contextmanager
def open_llm(
    author: Author, budget: Budget, observer: Observer, stored: EndpointSettings | None = None, *, patient: bool = False
) -> Iterator[tuple[LLM, EndpointSettings | None]]:
    """The LLM, and the settings that the run records."""
    if author.replies:
        if author.endpoint != EndpointSettings():
            observer.note("The replies come from files, so the endpoint's options have no effect.")
        yield StoredReplies(author.replies), stored
        return
    connection = resolve(author.endpoint, stored)
    from kernelagent.agent.endpoint.client import Endpoint  # The openai package is slow to import.

    with Endpoint(connection, on_text=observer.writing, on_retry=observer.note, patient=patient) as endpoint:
        if budget.max_cost and not endpoint.price_known:
            raise UsageError(
                f"--max-cost cannot be kept, because the price of {connection.settings.model} is not known. "
                "Set KERNELAGENT_PRICES to the dollars per million input and output tokens, such as 0.5,2."
            )
        yield endpoint, connection.settings
