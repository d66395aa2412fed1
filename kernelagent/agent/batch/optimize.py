"""Starts a batch, or takes one up again."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from kernelagent import __version__
from kernelagent.agent.authors import open_inbox
from kernelagent.agent.batch.authors import nobody, open_authors
from kernelagent.agent.batch.due import due_entries
from kernelagent.agent.batch.requests import spent, write_batch_requests
from kernelagent.agent.batch.searches import Searches
from kernelagent.agent.evaluators import evaluator_for_batch, open_evaluator
from kernelagent.agent.guard import try_known_good
from kernelagent.agent.llm.offline.inbox import Inbox
from kernelagent.agent.observer import Observer
from kernelagent.agent.optimize import UNSTEERED
from kernelagent.agent.options import Author, Target, updated
from kernelagent.agent.search.resuming import note_if_late
from kernelagent.agent.steering import combined
from kernelagent.errors import KernelAgentError, UsageError
from kernelagent.runs import wording
from kernelagent.runs.batch.record import Batch, BatchStop, Limits, Manifest
from kernelagent.runs.batch.result import BatchResult, batch_result
from kernelagent.runs.batch.store import BatchStore, create_batch, entries_for, open_batch, require_vacant
from kernelagent.runs.batch.table import SUMMARY, render_table
from kernelagent.runs.catalog import enlist, new_folder_named
from kernelagent.runs.folder import Folder
from kernelagent.runs.record import Steering
from kernelagent.runs.store import open_run
from kernelagent.schema.settings import JudgeSettings
from kernelagent.tasks.discovery import Found


def optimize_batch(
    found: Sequence[Found],
    settings: JudgeSettings,
    target: Target,
    author: Author | None,
    limits: Limits,
    run_dir: Path | None,
    observer: Observer,
    steering: Steering = UNSTEERED,
) -> BatchResult:
    """With no `author` it is a dry run. Whatever can be refused is refused before the folder is made."""
    if run_dir:
        require_vacant(run_dir)
    with ExitStack() as stack:
        authors, endpoint = nobody, None
        if author:
            author.require_fit_to_begin()
            names = [each.name for each in found]
            authors, endpoint = stack.enter_context(open_authors(author, names, limits, observer))
        evaluator = stack.enter_context(open_evaluator(target, settings, observer))
        if author and not author.replies:
            try_known_good(evaluator, observer)
        manifest = Manifest(
            version=__version__,
            created=datetime.now(UTC),
            kind=evaluator.machine.kind,
            settings=settings,
            endpoint=endpoint,
            limits=limits,
            steering=combined(UNSTEERED, steering),
            dry_run=author is None,
            tasks=entries_for(found),
        )
        store = stack.enter_context(create_batch(run_dir or new_folder_named("batch"), manifest, found))
        enlist(store.batch.folder, observer.note)
        with _resumable(store.batch, target, author):
            entries = [entry for entry in manifest.tasks if not entry.error]
            observer.batch_started(store.batch, len(entries))
            Searches(store, authors, 0, observer).run(entries, evaluator)
            return _conclude(store)


def resume_batch(
    path: Path, target: Target, author: Author, changes: Limits, observer: Observer, more: Steering = UNSTEERED
) -> BatchResult:
    """Those of `changes` that were set replace the batch's own. A dry run becomes a search only if given an author."""
    target.require_no_data()
    if more.start_from:
        raise UsageError(f"--start-from is for a single run. Resume one of those under {path / 'tasks'}.")
    with open_batch(path) as store, ExitStack() as stack:
        batch, before = store.batch, store.batch.manifest
        if inbox := open_inbox(author, before.endpoint, observer):
            _deliver(inbox, batch, observer)
        limits, offline = updated(before.limits, changes), author.is_offline(before.endpoint)
        dry_run = before.dry_run and author == Author()
        # Replies from files that ran out leave nothing to ask, unless the options say otherwise.
        asks_the_same = author == Author() and not limits.per_task.exceeds(before.limits.per_task)
        ran_out = before.stop == "done" and not before.endpoint and asks_the_same
        terms = {"limits": limits, "steering": combined(before.steering, more), "dry_run": dry_run}
        now = batch_result(batch)
        note_if_late(more, observer, is_pending=any(task.state == "waiting" for task in now.tasks))
        authors, endpoint = nobody, before.endpoint
        opening = open_authors(author, [entry.name for entry in before.tasks], limits, observer, endpoint)
        if offline or author.replies:
            authors, endpoint = stack.enter_context(opening)
        needs_key = not (offline or author.replies or dry_run or ran_out)
        entries = due_entries(batch, now, before.model_copy(update=terms), author, None if needs_key else authors)
        if entries and needs_key:
            authors, endpoint = stack.enter_context(opening)
        if not entries:
            store.save(**terms, endpoint=endpoint)
            return _conclude(store)
        evaluator = stack.enter_context(evaluator_for_batch(batch, target))
        if needs_key or offline:
            try_known_good(evaluator, observer)
        store.save(**terms, endpoint=endpoint, stop=None)
        with _resumable(batch, target, author):
            observer.batch_started(batch, len(entries))
            Searches(store, authors, now.summary.overall.usage.cost_usd or 0, observer).run(entries, evaluator)
            return _conclude(store)


def _deliver(inbox: Inbox, batch: Batch, observer: Observer) -> None:
    """A run that can't be opened does not keep the others from their replies."""
    for task in batch_result(batch).tasks:
        try:
            if task.run:
                with open_run(task.run) as store:
                    inbox.deliver(store)
        except UsageError as error:
            observer.note(f"{task.task} cannot take its replies now. {error}")
    inbox.report()
    write_batch_requests(batch, batch_result(batch))


@contextmanager
def _resumable(batch: Batch, target: Target, author: Author | None) -> Iterator[None]:
    try:
        yield
    except (KernelAgentError, KeyboardInterrupt) as error:
        flags = [*(author.flags(batch.manifest.endpoint) if author else []), *target.flags]
        error.add_note(f"The batch is stored. To go on: {wording.command('resume', batch.folder, *flags)}")
        raise


def _conclude(store: BatchStore) -> BatchResult:
    result = batch_result(store.batch)
    is_waiting = any(task.state == "waiting" for task in result.tasks)
    stop: BatchStop = spent(store.batch, result) or ("waiting" if is_waiting else "done")
    store.save(stop=stop)
    result.stop = stop
    write_batch_requests(store.batch, result)
    Folder(result.run).write(SUMMARY, render_table(result))
    return result
