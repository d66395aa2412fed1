"""Runs the searches of a batch's tasks side by side."""

import itertools
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress

from kernelagent.agent.authors import Authors
from kernelagent.agent.batch.share import Moved, Share, sharing
from kernelagent.agent.batch.spending import Metered, Spending
from kernelagent.agent.batch.turns import Turns
from kernelagent.agent.evaluators import failure, prepare
from kernelagent.agent.job import new_header
from kernelagent.agent.observer import Observer, TaskObserver
from kernelagent.agent.search.loop import search
from kernelagent.agent.search.resuming import adopt_bench, awaits_a_verdict
from kernelagent.errors import KernelAgentError
from kernelagent.runs.batch.record import Entry
from kernelagent.runs.batch.result import task_result
from kernelagent.runs.batch.store import BatchStore, has_run, read_source, run_folder
from kernelagent.runs.record import Bench, Header, Steering
from kernelagent.runs.store import Store, create_run, open_run, read_run
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import without_folders

MAX_FAILURES = 5
"""Of the endpoint or the machine, in a row. After these the cause is unlikely to lie with any one task."""
CLOCK_SECONDS = 10
"""How much of the time spent a kill can lose."""


def steering_for(batch: Steering, run: Header) -> Steering:
    """A task keeps the candidates that it was given on its own."""
    return batch.model_copy(update={"start_from": run.steering.start_from})


class _TooLate(Exception):
    """A total is spent, and the task has nothing left that is owed a verdict."""


class Searches:
    def __init__(self, store: BatchStore, authors: Authors, cost: float, observer: Observer) -> None:
        """`cost` is what the batch has spent so far."""
        self._store, self._batch, self._authors, self._observer = store, store.batch, authors, observer
        self._spending = Spending(store.batch.manifest.limits, cost, store.batch.manifest.seconds)
        self._failures = itertools.count(1)
        self._ending = False

    def run(self, rounds: Iterable[list[Entry]], evaluator: Evaluator) -> None:
        """The tasks of one round have all had their turn before the next round is looked at."""
        with sharing(evaluator, self._threads(evaluator)) as (turns, pool):
            try:
                for entries in rounds:
                    pending = {pool.submit(self._take, entry, turns) for entry in entries}
                    while pending:
                        done, pending = wait(pending, CLOCK_SECONDS, FIRST_EXCEPTION)
                        self._store.save(seconds=self._spending.seconds)
                        for future in done:
                            future.result()
            except KernelAgentError:
                self._collect_replies(turns, pool)
                raise
            finally:
                self._ending = True

    def _collect_replies(self, turns: Turns, pool: ThreadPoolExecutor) -> None:
        """The requests that the server has accepted are paid for, so their replies are stored before the batch ends."""
        self._ending = True
        turns.close()
        pool.shutdown(wait=False, cancel_futures=True)
        if under_way := self._spending.close():
            self._observer.note(
                f"Waiting for the requests under way ({under_way}), to store their replies. Ctrl-C gives them up."
            )
        if self._spending.wait_for_replies():
            pool.shutdown()
        self._store.save(seconds=self._spending.seconds)

    def _threads(self, evaluator: Evaluator) -> int:
        """Enough tasks under way that the requests and the devices can both be kept busy."""
        if self._batch.manifest.dry_run:
            return evaluator.devices * self._batch.manifest.limits.samples  # So that a task's samples share its judge.
        return 2 * self._batch.manifest.limits.max_requests + evaluator.slots

    def _take(self, entry: Entry, turns: Turns) -> None:
        try:
            self._require_budget(entry)
            self._work_on(entry, turns)
        except _TooLate:
            return
        except KernelAgentError as error:
            if not self._ending:  # Or else the error is of our own making.
                self._fail(entry, error)
        else:
            self._failures = itertools.count(1)
            self._observer.task_ended(task_result(self._batch, self._store.save_error(entry, None)))

    def _require_budget(self, entry: Entry) -> None:
        if self._spending.stop and not (
            has_run(self._batch, entry) and awaits_a_verdict(read_run(run_folder(self._batch, entry)))
        ):
            raise _TooLate

    def _fail(self, entry: Entry, error: KernelAgentError) -> None:
        failed = failure(entry.name, error)
        entry = self._store.save_error(entry, without_folders(failed.error or ""), refused=failed.state == "refused")
        self._observer.task_ended(task_result(self._batch, entry))
        if not entry.refused and (error in self._spending.never_answered or next(self._failures) >= MAX_FAILURES):
            raise error

    def _work_on(self, entry: Entry, turns: Turns) -> None:
        task, observer = read_source(self._batch, entry), TaskObserver(entry.name, self._observer)
        share = Share(turns, task, pinned=True, before_preparing=lambda: self._require_budget(entry))
        manifest = self._batch.manifest
        if manifest.shares_replies and len(manifest.tasks) <= turns.evaluator.capacity:
            turns.join(task)  # It keeps its judge for the next round.
        with share, ExitStack() as stack:
            bench = prepare(share, task, observer)
            store = self._open(entry, task, bench, stack)
            llm = Metered(self._authors.llm_for(entry.name), self._spending)
            while manifest.is_searched(entry):
                adopt_bench(store, bench, observer)
                with suppress(Moved):
                    return search(store, llm, share, observer, self._spending.deadline)
                bench = prepare(share, task, observer)

    def _open(self, entry: Entry, task: Task, bench: Bench, stack: ExitStack) -> Store:
        manifest, folder = self._batch.manifest, run_folder(self._batch, entry)
        if has_run(self._batch, entry):
            store = stack.enter_context(open_run(folder))
            budget, steering = manifest.budget_of(entry), steering_for(manifest.steering, store.run.header)
            store.save_header(budget=budget, steering=steering, endpoint=manifest.endpoint, stop=None)
            return store
        header = new_header(task, manifest.settings, manifest.endpoint, manifest.budget_of(entry), manifest.steering)
        return stack.enter_context(create_run(folder, header, task, bench))
