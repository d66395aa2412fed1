"""What `optimize` and `resume` work on. Here it is one run; batch/job.py has the other kind."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Protocol

from kernelagent import __version__
from kernelagent.agent.authors import Authors
from kernelagent.agent.evaluators import prepare
from kernelagent.agent.llm.offline.inbox import Inbox
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author, Options, updated
from kernelagent.agent.search.loop import search
from kernelagent.agent.search.resuming import adopt_bench, has_work
from kernelagent.agent.search.strategy import spent_budget
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Budget, Header, Run, Steering
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task


class Job(Protocol):
    """A run or a batch that is open for writing, on the terms that it stores as the options change them."""

    @property
    def stored(self) -> Run | Batch: ...

    batch: Sequence[str]
    """The names of a batch's tasks."""
    cost_limit: float | None

    def deliver(self, inbox: Inbox) -> None: ...

    def is_waiting(self) -> bool:
        """Whether a stored request has had no reply."""

    def may_ask(self) -> bool:
        """If not, it needs neither a model nor a key."""

    def needs_device(self, authors: Authors) -> bool: ...

    def prepare(self, evaluator: Evaluator) -> None:
        """What must succeed before the stored terms are changed."""

    def save_terms(self, **changes: object) -> None: ...

    def search(self, authors: Authors, evaluator: Evaluator) -> None: ...

    def conclude(self) -> None: ...


class RunJob:
    batch: Sequence[str] = ()

    def __init__(self, store: Store, options: Options, observer: Observer) -> None:
        self._store, self._author, self._target, self._observer = store, options.author, options.target, observer
        self.stored, self._bench = store.run, store.run.bench
        self._budget = updated(store.run.header.budget, options.budget)
        self._steering = store.run.header.steering.plus(options.steering)
        self.cost_limit = self._budget.max_cost

    def deliver(self, inbox: Inbox) -> None:
        inbox.deliver(self._store)

    def is_waiting(self) -> bool:
        return bool(self.stored.pending)

    def may_ask(self) -> bool:
        header = self.stored.header
        is_steered = header.endpoint is not None and self._steering != header.steering
        is_to_go_on = self._author != Author() or self._budget.exceeds(header.budget) or is_steered
        has_ended = header.stop not in (None, "cost", "minutes")  # Those limits may have been its batch's.
        return (is_to_go_on or not has_ended) and not spent_budget(self.stored, self._budget)

    def needs_device(self, authors: Authors) -> bool:
        """Only offline can it do without: otherwise a resume is also how a run is measured on another machine."""
        run, author = self.stored, self._author
        is_idle = author.is_offline(run.header.endpoint) and not (
            has_work(run, self._budget, self._steering, author.endpoint.model, offline=True)
            or self._target.adds_to(run.preparation)
        )
        if not is_idle and (lacking := self._target.lacks(run.preparation)):
            raise UsageError(
                "This run's candidates are checked on your own tensors, which are never stored. "
                f"Pass {' FILE and '.join(lacking)} FILE again. "
                "To go on without them, begin a new run with --start-from and this run's best.py."
            )
        return not is_idle

    def prepare(self, evaluator: Evaluator) -> None:
        self._bench = prepare(evaluator, self.stored.task, self._observer)

    def save_terms(self, **changes: object) -> None:
        self._store.save_header(budget=self._budget, steering=self._steering, **changes)

    def search(self, authors: Authors, evaluator: Evaluator) -> None:
        adopt_bench(self._store, self._bench, self._observer)
        self._observer.started(self.stored)
        search(self._store, authors.llm_for(self.stored.task.filename), evaluator, self._observer)

    def conclude(self) -> None:
        """The search has stored why it ended."""


def new_header(
    task: Task, settings: JudgeSettings, endpoint: EndpointSettings | None, budget: Budget, steering: Steering
) -> Header:
    return Header(
        version=__version__,
        created=datetime.now(UTC),
        task=task.filename,
        helpers=list(task.helpers),
        settings=settings,
        endpoint=endpoint,
        budget=budget,
        steering=Steering().plus(steering),
    )
