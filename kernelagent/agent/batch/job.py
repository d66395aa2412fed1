"""A batch as a `Job`: which of its tasks are taken up, and how it ends."""

from collections.abc import Iterator, Sequence
from typing import Literal

from kernelagent.agent.authors import Authors
from kernelagent.agent.batch.allotting import next_allotment
from kernelagent.agent.batch.searches import Searches, steering_for
from kernelagent.agent.llm.offline.inbox import Inbox
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author, Options, updated
from kernelagent.agent.search.resuming import awaits_a_verdict, has_work
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Entry, Manifest
from kernelagent.runs.batch.result import BatchResult, TaskResult, batch_result
from kernelagent.runs.batch.store import BatchStore, has_source
from kernelagent.runs.batch.table import SUMMARY, render_table
from kernelagent.runs.folder import Folder
from kernelagent.runs.record import Budget, Run
from kernelagent.runs.store import open_run, read_run
from kernelagent.sandbox.evaluator import Evaluator


def require_no_single_options(options: Options) -> None:
    options.target.require_no_data()
    if options.steering.start_from:
        raise UsageError("--start-from is for a single run, such as one of those in a batch's tasks folder.")


class BatchJob:
    def __init__(self, store: BatchStore, options: Options, observer: Observer) -> None:
        require_no_single_options(options)
        self._store, self._author, self._observer = store, options.author, observer
        self.stored = store.batch
        self._before = before = store.batch.manifest
        self._limits = updated(before.limits, options.limits)
        self._steering = before.steering.plus(options.steering)
        self._dry_run = before.dry_run and options.author == Author()
        self._due = [
            entry for entry in before.tasks if not entry.error and (self._dry_run or before.is_searched(entry))
        ]
        self.batch: Sequence[str] = [entry.name for entry in before.tasks]
        self.cost_limit = self._limits.max_cost or self._limits.task_cost

    def deliver(self, inbox: Inbox) -> None:
        """A run that can't be opened does not keep the others from their replies."""
        for task in batch_result(self.stored).tasks:
            try:
                if task.run:
                    with open_run(task.run) as store:
                        inbox.deliver(store)
            except UsageError as error:
                self._observer.note(f"{task.task} cannot take its replies now. {error}")

    def is_waiting(self) -> bool:
        return _is_waiting(batch_result(self.stored))

    def may_ask(self) -> bool:
        before = self._before
        # Replies from files that ran out leave nothing to ask, unless the options say otherwise.
        asks_the_same = self._author == Author() and not self._limits.per_task.exceeds(before.limits.per_task)
        if self._dry_run or (before.stop == "done" and not before.endpoint and asks_the_same):
            return False
        return bool(self._author.replies or self._due_entries(None) or self._allot(None)[1])

    def needs_device(self, authors: Authors) -> bool:
        self._due = self._due_entries(authors)
        return bool(self._due or self._allot(authors)[1])

    def prepare(self, evaluator: Evaluator) -> None:
        """Each task is prepared in its turn."""

    def save_terms(self, **changes: object) -> None:
        self._store.save(**dict(self._terms()) | changes)

    def search(self, authors: Authors, evaluator: Evaluator) -> None:
        self._observer.started(self.stored, len(self._due or self.batch))
        searches = Searches(self._store, authors, batch_result(self.stored).cost, self._observer)
        searches.run(self._rounds(authors), evaluator)

    def conclude(self) -> None:
        self._store.save(stop=self._stop(batch_result(self.stored)) or "done")
        Folder(self.stored.folder).write(SUMMARY, render_table(batch_result(self.stored)))

    def _terms(self) -> Manifest:
        """As the options change them. A lower total takes back the shared replies that have not come."""
        manifest = self.stored.manifest
        entries = manifest.tasks
        if sum(entry.attempts for entry in entries) > self._limits.attempts:
            entries = [
                entry.model_copy(update={"attempts": max(1, len(read_run(task.run).answered)) if task.run else 0})
                for entry, task in zip(entries, batch_result(self.stored).tasks, strict=True)
            ]
        changes = {"limits": self._limits, "steering": self._steering, "dry_run": self._dry_run, "tasks": entries}
        return manifest.model_copy(update=changes)

    def _rounds(self, authors: Authors) -> Iterator[list[Entry]]:
        yield self._due
        while True:
            entries, raised = self._allot(authors)
            if not raised:
                return
            self._store.save(tasks=entries)
            self._observer.note(
                "Replies allotted so far: " + ", ".join(f"{e.name} {e.attempts}" for e in entries) + "."
            )
            yield raised

    def _allot(self, authors: Authors | None) -> tuple[list[Entry], list[Entry]]:
        """All entries after the next round of shared replies, and those of them that get more than they had."""
        terms = self._terms()
        if self._dry_run or not terms.shares_replies or self._stop(batch_result(self.stored)):
            return terms.tasks, []

        def can_go_on(entry: Entry, run: Run | None) -> bool:
            if not run:
                return not authors or authors.llm_for(entry.name).limit != 0
            one_more = self._limits.per_task.model_copy(update={"attempts": len(run.answered) + 1, "variants": 0})
            return self._has_work(entry, run, one_more, authors)

        entries = next_allotment(self.stored, self._limits.attempts, can_go_on)
        return entries, [new for new, old in zip(entries, terms.tasks, strict=True) if new.attempts > old.attempts]

    def _stop(self, result: BatchResult) -> Literal["cost", "minutes", "waiting"] | None:
        """Why nothing more can be asked for now."""
        spent = self._limits.spent(result.cost, self.stored.manifest.seconds)
        return spent or ("waiting" if _is_waiting(result) else None)

    def _has_work(self, entry: Entry, run: Run, budget: Budget, authors: Authors | None) -> bool:
        offline, files = (
            self._author.is_offline(self._before.endpoint),
            authors.llm_for(entry.name).limit if authors else None,
        )
        steering = steering_for(self._steering, run.header)
        return has_work(run, budget, steering, self._author.endpoint.model, offline=offline, files=files)

    def _due_entries(self, authors: Authors | None) -> list[Entry]:
        """Each costs a preparation on the device, so none is taken up in vain. No `authors`: an endpoint."""
        author, before, terms, result = self._author, self._before, self._terms(), batch_result(self.stored)
        is_spent = self._stop(result) in ("cost", "minutes")
        offline = author.is_offline(before.endpoint)
        # A batch that was cut short gets on with the rest. After its end the user may have installed what was missing.
        retries = before.stop not in (None, "waiting") and not (offline and author.replies)

        def is_due(entry: Entry, task: TaskResult) -> bool:
            if is_spent:
                return task.run is not None and not entry.refused and awaits_a_verdict(read_run(task.run))
            if entry.refused:
                return retries and has_source(self.stored, entry)
            if task.error:
                return True
            if not task.run:
                return terms.dry_run or terms.is_searched(entry)
            return terms.is_searched(entry) and self._has_work(
                entry, read_run(task.run), terms.budget_of(entry), authors
            )

        return [entry for entry, task in zip(terms.tasks, result.tasks, strict=True) if is_due(entry, task)]


def _is_waiting(result: BatchResult) -> bool:
    return any(task.state == "waiting" for task in result.tasks)
