"""Starts a batch, or takes one up again."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from kernelagent import __version__
from kernelagent.agent.batch.authors import nobody, open_authors
from kernelagent.agent.batch.searches import Searches
from kernelagent.agent.evaluators import evaluator_for_batch, open_evaluator
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author, Target, checked
from kernelagent.agent.strategy import spent_budget
from kernelagent.errors import KernelAgentError
from kernelagent.runs import wording
from kernelagent.runs.batch.record import Batch, Entry, Limits, Manifest
from kernelagent.runs.batch.result import BatchResult, batch_result, task_result
from kernelagent.runs.batch.store import create_batch, entries_for, has_source, open_batch, require_vacant
from kernelagent.runs.batch.table import SUMMARY, render_table
from kernelagent.runs.catalog import new_folder_named
from kernelagent.runs.folder import Folder
from kernelagent.runs.store import read_run
from kernelagent.sandbox.settings import JudgeSettings
from kernelagent.tasks.discovery import Found


def optimize_batch(
    found: Sequence[Found],
    settings: JudgeSettings,
    target: Target,
    author: Author | None,
    limits: Limits,
    run_dir: Path | None,
    observer: Observer,
) -> BatchResult:
    """With no `author` it is a dry run. Whatever can be refused is refused before the folder is made."""
    if run_dir:
        require_vacant(run_dir)
    with ExitStack() as stack:
        authors, endpoint = nobody, None
        if author:
            names = [each.name for each in found]
            authors, endpoint = stack.enter_context(open_authors(author, names, limits, observer))
        evaluator = stack.enter_context(open_evaluator(target, settings, observer))
        manifest = Manifest(
            version=__version__,
            created=datetime.now(UTC),
            kind=evaluator.machine.kind,
            settings=settings,
            endpoint=endpoint,
            limits=limits,
            dry_run=author is None,
            tasks=entries_for(found),
        )
        store = stack.enter_context(create_batch(run_dir or new_folder_named("batch"), manifest, found))
        with _resumable(store.batch, target, author):
            entries = [entry for entry in manifest.tasks if not entry.error]
            observer.batch_started(store.batch, len(entries))
            Searches(store, authors, 0, observer).run(entries, evaluator)
        return _summarize(store.batch)


def resume_batch(path: Path, target: Target, author: Author, changes: Limits, observer: Observer) -> BatchResult:
    """Those of `changes` that were set replace the batch's own. A dry run becomes a search only if given an author."""
    with open_batch(path) as store, ExitStack() as stack:
        batch, before = store.batch, store.batch.manifest
        limits = checked(Limits, **before.limits.model_dump() | changes.model_dump(exclude_unset=True))
        dry_run = before.dry_run and author == Author()
        # Replies from files that ran out leave nothing to ask, unless the options say otherwise.
        ran_out = before.stop == "done" and not before.endpoint and author == Author() and limits == before.limits
        entries = [entry for entry in before.tasks if _is_due(batch, entry, limits, dry_run=dry_run, ran_out=ran_out)]
        authors, endpoint = nobody, before.endpoint
        if entries and not (dry_run or ran_out):
            names = [entry.name for entry in before.tasks]
            authors, endpoint = stack.enter_context(open_authors(author, names, limits, observer, endpoint))
        if not entries:
            store.save(limits=limits, stop=before.stop or "done")
            return _summarize(batch)
        evaluator = stack.enter_context(evaluator_for_batch(batch, target))
        cost = sum(task_result(batch, entry).usage.cost_usd or 0 for entry in before.tasks)
        store.save(limits=limits, endpoint=endpoint, dry_run=dry_run, stop=None)
        with _resumable(batch, target, author):
            observer.batch_started(batch, len(entries))
            Searches(store, authors, cost, observer).run(entries, evaluator)
        return _summarize(batch)


def _is_due(batch: Batch, entry: Entry, limits: Limits, *, dry_run: bool, ran_out: bool) -> bool:
    if entry.refused:
        # A batch that was cut short gets on with the rest. After that the user may have installed what was missing.
        return batch.manifest.stop is not None and has_source(batch, entry)
    result = task_result(batch, entry)
    if result.error or not result.run:
        return True
    if dry_run:
        return False
    return not (result.stop and (ran_out or spent_budget(read_run(result.run), limits.per_task)))


@contextmanager
def _resumable(batch: Batch, target: Target, author: Author | None) -> Iterator[None]:
    try:
        yield
    except (KernelAgentError, KeyboardInterrupt) as error:
        flags = [*(author.flags(batch.manifest.endpoint) if author else []), *target.flags]
        error.add_note(f"The batch is stored. To go on: {wording.command('resume', batch.folder, *flags)}")
        raise


def _summarize(batch: Batch) -> BatchResult:
    result = batch_result(batch)
    Folder(batch.folder).write(SUMMARY, render_table(result))
    return result
