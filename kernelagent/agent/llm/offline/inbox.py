"""Puts the replies that have come into the runs that wait for them, and accounts for the rest."""

import textwrap
from collections.abc import Collection
from pathlib import Path

from kernelagent.agent.llm.arrival import store_reply
from kernelagent.agent.llm.endpoint.accounting import usage_of
from kernelagent.agent.llm.endpoint.settings import Connection
from kernelagent.agent.llm.offline.requests import as_text, awaited, custom_id
from kernelagent.agent.llm.offline.results import Arrival, read_results
from kernelagent.agent.observer import Observer
from kernelagent.runs.exchange import Reply, Request
from kernelagent.runs.record import Run
from kernelagent.runs.store import Store

MOST_NAMED = 12


class Inbox:
    def __init__(self, path: Path, connection: Connection, observer: Observer) -> None:
        self._path, self._connection, self._observer = path, connection, observer
        self._results = read_results(path)
        self._missing: list[str] = []
        self._stored = 0

    def deliver(self, store: Store) -> None:
        self._pass_over_the_stored(store.run)
        for id, request in awaited(store.run).items():
            if arrival := self._choose(id, request):
                # First, so that no kill leaves a run that seems to have nothing to judge.
                store.save_header(stop=None)
                store_reply(store, store.run.attempt(request.id), self._reply(arrival, request))
                self._stored += 1

    def report(self) -> None:
        """Once every run has had its replies."""
        self._observer.note(f"New replies stored: {self._stored or 'none'}.")
        leftovers = {
            f"Still pending, with no reply in {self._path}": self._missing,
            "Skipped, as they answer no request of this run or batch": self._results.arrivals,
            "Skipped, as they are damaged or no result of the Batch format": self._results.damaged,
            "Skipped, as they are neither a .jsonl of results nor named <custom_id>.md": self._results.unread,
        }
        for cause, names in leftovers.items():
            if names:
                self._observer.note(f"{cause}: {_some(names)}.")

    def _pass_over_the_stored(self, run: Run) -> None:
        """A folder may keep the replies of earlier rounds."""
        for attempt in run.answered:
            if attempt.request and attempt.reply:
                id = custom_id(run, attempt.request)
                usable = [each for each in self._results.arrivals.pop(id, []) if not _fault(each, attempt.request)]
                if usable and attempt.reply.text.split() not in [_text(each).split() for each in usable]:
                    self._observer.note(
                        f"{id} has its reply already, so the other one in {usable[0].place} is skipped."
                    )

    def _choose(self, id: str, request: Request) -> Arrival | None:
        arrivals = self._results.arrivals.pop(id, [])
        usable = [each for each in arrivals if not _fault(each, request)]
        if not arrivals:
            self._missing.append(id)
        elif not usable:
            self._observer.note(f"{id} is still pending ({arrivals[-1].place}): {_fault(arrivals[-1], request)}.")
        chosen = min(usable, key=lambda each: each.transcript.cut_off, default=None)
        if chosen and len({_text(each) for each in usable}) > 1:
            self._observer.note(f"{id} has {len(usable)} replies. The one in {chosen.place} is taken.")
        return chosen

    def _reply(self, arrival: Arrival, request: Request) -> Reply:
        transcript, connection = arrival.transcript, self._connection
        model = transcript.model or connection.settings.model
        billed = connection.model_copy(update={"settings": connection.settings.model_copy(update={"model": model})})
        usage = usage_of(billed, request, [transcript])
        return Reply(
            text=connection.storable(_text(arrival)),
            reasoning=connection.storable(transcript.reasoning.getvalue()),
            cut_off=transcript.cut_off,
            blocked=transcript.blocked,
            usage=usage.model_copy(update={"cost_usd": None}) if arrival.is_saved_text else usage,
            model=model and connection.storable(model),
        )


def _text(arrival: Arrival) -> str:
    return arrival.transcript.text.getvalue().encode(errors="replace").decode()


def _fault(arrival: Arrival, request: Request) -> str | None:
    """One that ran into the length limit or a filter is a reply, even with no text: it would do so again."""
    words = _text(arrival).split()
    if arrival.failure:
        return textwrap.shorten(arrival.failure, 300).rstrip(".")
    if not words and not arrival.transcript.cut_off:
        return "the reply is empty"
    return "it is the request, not its reply" if words == as_text(request).split() else None


def _some(names: Collection[str]) -> str:
    shown = "; ".join(name[:200] for name in list(names)[:MOST_NAMED])
    return shown + f"; and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
