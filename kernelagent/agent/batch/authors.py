"""Opens the LLM of each task of a batch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kernelagent.agent.authors import NoReplies, open_llm
from kernelagent.agent.llm.interface import LLM
from kernelagent.agent.llm.stored_replies import StoredReplies
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author
from kernelagent.runs.batch.record import Limits
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Budget

Authors = Callable[[str], LLM]
"""Gives the LLM for a task's name."""


def nobody(name: str, /) -> LLM:
    return NoReplies()


@contextmanager
def open_authors(
    author: Author, names: Sequence[str], limits: Limits, observer: Observer, stored: EndpointSettings | None = None
) -> Iterator[tuple[Authors, EndpointSettings | None]]:
    """The authors, and the settings that the batch records."""
    replies = None if author.is_offline(stored) else author.replies
    own = {name: folder for name in names if replies and (folder := _folder_for(name, replies))}
    if own:
        if len(own) < len(names):
            observer.note(f"{len(names) - len(own)} of the tasks have no folder of replies in {replies}.")
        yield (lambda name: StoredReplies(own[name]) if name in own else NoReplies()), stored
        return
    priced = Budget(max_cost=limits.max_cost or limits.task_cost)
    with open_llm(author, priced, observer, stored, patient=True) as (llm, endpoint):
        yield (lambda name: llm), endpoint


def _folder_for(name: str, replies: Path) -> Path | None:
    """For `a/b.py`: `a/b/`, or else `b/`. For `a/b/task.py`, `b/replies/` too."""
    parts = Path(name.removesuffix(".py")).parts
    tails = [Path(*parts[start:]) for start in range(len(parts))]
    places = [replies / tail for tail in tails] + [replies / tail.parent / "replies" for tail in tails[:-1]]
    return next(filter(os.path.isdir, places), None)
