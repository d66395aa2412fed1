"""A batch as a `Job`: which of its tasks are taken up, and how it ends."""

from collections.abc import Sequence

from kernelagent.agent.authors import Authors
from kernelagent.agent.batch.searches import Searches, steering_for
from kernelagent.agent.llm.offline.inbox import Inbox
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author, Options, updated
from kernelagent.agent.search.resuming import awaits_a_verdict, has_work
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Entry
from kernelagent.runs.batch.result import TaskResult, batch_result
from kernelagent.runs.batch.store import BatchStore, has_source
from kernelagent.runs.batch.table import SUMMARY, render_table
from kernelagent.runs.folder import Folder
from kernelagent.runs.store import open_run, read_run
from kernelagent.sandbox.evaluator import Evaluator


class BatchJob:
    def __init__(self, store: BatchStore, options: Options, observer: Observer) -> None:
        options.target.require_no_data()
        if options.steering.start_from:
            raise UsageError(f"--start-from is for a single run. Resume one of those under {store.batch.folder}/tasks.")
        self._store, self._author, self._observer = store, options.author, observer
        self.stored = store.batch
        self._before = before = store.batch.manifest
        self._limits = updated(before.limits, options.limits)
        self._steering = before.steering.plus(options.steering)
        self._dry_run = before.dry_run and options.author == Author()
        self._due = [entry for entry in before.tasks if not entry.error]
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
        return any(task.state == "waiting" for task in batch_result(self.stored).tasks)

    def may_ask(self) -> bool:
        before = self._before
        # Replies from files that ran out leave nothing to ask, unless the options say otherwise.
        asks_the_same = self._author == Author() and not self._limits.per_task.exceeds(before.limits.per_task)
        if self._dry_run or (before.stop == "done" and not before.endpoint and asks_the_same):
            return False
        return bool(self._author.replies or self._due_entries(None))

    def needs_device(self, authors: Authors) -> bool:
        self._due = self._due_entries(authors)
        return bool(self._due)

    def prepare(self, evaluator: Evaluator) -> None:
        """Each task is prepared in its turn."""

    def save_terms(self, **changes: object) -> None:
        self._store.save(limits=self._limits, steering=self._steering, dry_run=self._dry_run, **changes)

    def search(self, authors: Authors, evaluator: Evaluator) -> None:
        self._observer.started(self.stored, len(self._due))
        Searches(self._store, authors, batch_result(self.stored).cost, self._observer).run(self._due, evaluator)

    def conclude(self) -> None:
        spent = self._limits.spent(batch_result(self.stored).cost, self.stored.manifest.seconds)
        self._store.save(stop=spent or ("waiting" if self.is_waiting() else "done"))
        Folder(self.stored.folder).write(SUMMARY, render_table(batch_result(self.stored)))

    def _due_entries(self, authors: Authors | None) -> list[Entry]:
        """Each costs a preparation on the device, so none is taken up in vain. No `authors`: an endpoint."""
        author, before, now = self._author, self._before, batch_result(self.stored)
        offline = author.is_offline(before.endpoint)
        # A batch that was cut short gets on with the rest. After its end the user may have installed what was missing.
        retries = before.stop not in (None, "waiting") and not (offline and author.replies)

        def is_due(entry: Entry, task: TaskResult) -> bool:
            if self._limits.spent(now.cost, before.seconds):
                return task.run is not None and not entry.refused and awaits_a_verdict(read_run(task.run))
            if entry.refused:
                return retries and has_source(self.stored, entry)
            if task.error or not task.run:
                return True
            if self._dry_run:
                return False
            run, files = read_run(task.run), authors.llm_for(entry.name).limit if authors else None
            steering = steering_for(self._steering, run.header)
            return has_work(run, self._limits.per_task, steering, author.endpoint.model, offline=offline, files=files)

        return [entry for entry, task in zip(before.tasks, now.tasks, strict=True) if is_due(entry, task)]
