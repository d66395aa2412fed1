"""Opens the LLM that the options ask for, for one task or for each task of a batch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kernelagent.agent.llm.endpoint.accounting import price_known
from kernelagent.agent.llm.endpoint.context import check_fits
from kernelagent.agent.llm.endpoint.settings import Connection, resolve, resolve_offline
from kernelagent.agent.llm.interface import LLM, OutOfReplies, Pending
from kernelagent.agent.llm.offline.results import holds_results
from kernelagent.agent.llm.stored_replies import StoredReplies
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author
from kernelagent.errors import UsageError
from kernelagent.runs.exchange import EndpointSettings, Reply, Request
from kernelagent.tasks.discovery import bare_name, split_sample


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


class Authors(NamedTuple):
    endpoint: EndpointSettings | None
    """What the run or batch records."""
    llm_for: Callable[[str], LLM] = lambda task: NoReplies()
    is_paid: bool = False


@contextmanager
def open_authors(
    author: Author,
    observer: Observer,
    *,
    stored: EndpointSettings | None = None,
    batch: Sequence[str] = (),
    cost_limit: float | None = None,
) -> Iterator[Authors]:
    """`batch` has the names of a batch's tasks."""
    if author.is_offline(stored):
        connection = _priced(resolve_offline(author.endpoint, stored), cost_limit)
        yield Authors(connection.settings, lambda task: Offline(connection.settings.context), is_paid=True)
    elif author.replies:
        if author.endpoint != EndpointSettings():
            observer.note("The replies come from files, so the endpoint's options have no effect.")
        yield Authors(stored, _from_files(author.replies, batch, observer))
    else:
        connection = _priced(resolve(author.endpoint, stored), cost_limit)
        from kernelagent.agent.llm.endpoint.client import Endpoint  # The openai package is slow to import.

        with Endpoint(connection, on_text=observer.writing, on_retry=observer.note, patient=bool(batch)) as endpoint:
            yield Authors(connection.settings, lambda task: endpoint, is_paid=True)


def _from_files(replies: Path, batch: Sequence[str], observer: Observer) -> Callable[[str], LLM]:
    """Unless a task has a folder of its own in there, the same files answer every task."""
    if own := {task: folder for task in batch if (folder := _folder_for(task, replies))}:
        if len(own) < len(batch):
            observer.note(f"{len(batch) - len(own)} of the tasks have no folder of replies in {replies}.")
        return lambda task: StoredReplies(own[task]) if task in own else NoReplies()
    if holds_results(replies):
        raise UsageError(
            f"{replies} holds replies to offline requests. Give it to `kernelagent resume` for the run or "
            "batch that wrote them, with --offline if that has used an endpoint since."
        )
    shared = StoredReplies(replies)
    return lambda task: shared


def _folder_for(task: str, replies: Path) -> Path | None:
    """For `a/b.py`: `a/b/`, or else `b/`. For `a/b/task.py`, `b/replies/` too. A sample's own, `b#2/`, goes first."""
    parts, (name, sample) = Path(bare_name(task)).parts, split_sample(task)
    tails = [Path(*parts[start:]) for start in range(len(parts))]
    places = [replies / tail for tail in tails] + [replies / tail.parent / "replies" for tail in tails[:-1]]
    return next(filter(os.path.isdir, places), None) or (_folder_for(name, replies) if sample else None)


def _priced(connection: Connection, cost_limit: float | None) -> Connection:
    if cost_limit and not price_known(connection):
        raise UsageError(
            f"--max-cost cannot be kept, because the price of {connection.settings.model or 'the model'} is not known. "
            "Set KERNELAGENT_PRICES to the dollars per million input and output tokens, such as 0.5,2."
        )
    return connection
