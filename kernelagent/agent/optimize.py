"""Starts a run or a batch, or takes one up again. What can be refused is, before a folder is made or a token spent."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

from kernelagent import __version__
from kernelagent.agent.authors import Authors, open_authors
from kernelagent.agent.batch.job import BatchJob, require_no_single_options
from kernelagent.agent.evaluators import evaluator_for, open_evaluator, prepare
from kernelagent.agent.guard import guarding
from kernelagent.agent.job import Job, RunJob, new_header
from kernelagent.agent.llm.endpoint.settings import resolve_offline
from kernelagent.agent.llm.offline.inbox import Inbox
from kernelagent.agent.observer import Observer
from kernelagent.agent.offline import update_requests
from kernelagent.agent.options import Options
from kernelagent.errors import KernelAgentError, UsageError
from kernelagent.runs import wording
from kernelagent.runs.batch.record import Batch, Manifest
from kernelagent.runs.batch.store import BATCH, create_batch, entries_for, is_batch, open_batch
from kernelagent.runs.catalog import link_into_runs, new_folder
from kernelagent.runs.record import Run, Steering
from kernelagent.runs.store import RUN, create_run, open_run
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.tasks.discovery import Found
from kernelagent.tasks.files import read_task


def optimize(path: Path, options: Options, observer: Observer) -> Run:
    task = read_task(path)
    with _beginning(options, observer) as (authors, evaluator):
        with _guarded(authors, evaluator, observer, options.steering):
            bench = prepare(evaluator, task, observer)
        header = new_header(task, options.settings, authors.endpoint, options.budget, options.steering)
        with create_run(options.run_dir or new_folder(task.name), header, task, bench) as store:
            link_into_runs(store.run.folder, observer.note)
            _search(RunJob(store, options, observer), authors, evaluator, options)
    return store.run


def optimize_samples(path: Path, options: Options, observer: Observer) -> Batch:
    """A batch of one task."""
    task = read_task(path)
    return optimize_batch([Found(name=task.filename, task=task)], options, observer)


def optimize_batch(
    found: Sequence[Found], options: Options, observer: Observer, files: Mapping[str, str | BaseModel] | None = None
) -> Batch:
    """`files` go into the batch's folder, by name, before it counts as one."""
    require_no_single_options(options)
    if (samples := options.limits.samples) > 1:
        found = [each.model_copy(update={"name": f"{each.name}#{n + 1}"}) for each in found for n in range(samples)]
    with _beginning(options, observer, batch=[each.name for each in found]) as (authors, evaluator):
        with _guarded(authors, evaluator, observer, options.steering):
            manifest = Manifest(
                version=__version__,
                created=datetime.now(UTC),
                kind=evaluator.machine.kind,
                settings=options.settings,
                endpoint=authors.endpoint,
                limits=options.limits,
                steering=Steering().plus(options.steering),
                dry_run=options.dry_run,
                tasks=entries_for(found),
            )
        with create_batch(options.run_dir or new_folder("batch"), manifest, found, files) as store:
            link_into_runs(store.batch.folder, observer.note)
            _search(BatchJob(store, options, observer), authors, evaluator, options)
    return store.batch


def resume(path: Path, options: Options, observer: Observer) -> Run | Batch:
    """The options that were given replace the stored ones."""
    with ExitStack() as stack:
        job: Job = (
            BatchJob(stack.enter_context(open_batch(path)), options, observer)
            if is_batch(path)
            else RunJob(stack.enter_context(open_run(path)), options, observer)
        )
        author, endpoint = options.author, job.stored.header.endpoint
        if author.replies and author.is_offline(endpoint):
            inbox = Inbox(author.replies, resolve_offline(author.endpoint, endpoint), observer)
            job.deliver(inbox)
            inbox.report()
            update_requests(job.stored)
        if (options.steering.hints or options.steering.templates) and job.is_waiting():
            observer.note(
                "Requests that are pending stay as they are, since their replies may be on the way. "
                "New hints and templates apply from the next round."
            )
        authors = Authors(endpoint)
        if author.is_offline(endpoint) or job.may_ask():
            opening = open_authors(author, observer, stored=endpoint, batch=job.batch, cost_limit=job.cost_limit)
            authors = stack.enter_context(opening)
        if job.needs_device(authors):
            evaluator = stack.enter_context(evaluator_for(job.stored, options.target))
            with _guarded(authors, evaluator, observer, job.stored.header.steering.plus(options.steering)):
                job.prepare(evaluator)
            job.save_terms(endpoint=authors.endpoint, stop=None)
            _search(job, authors, evaluator, options)
        else:
            job.save_terms(endpoint=authors.endpoint)
            job.conclude()
            update_requests(job.stored)
        return job.stored


@contextmanager
def _beginning(options: Options, observer: Observer, batch: Sequence[str] = ()) -> Iterator[tuple[Authors, Evaluator]]:
    author, limits = options.author, options.limits
    if author.endpoint.offline and author.replies and not options.dry_run:
        raise UsageError("A new --offline run has no request to answer yet. Give --replies to `resume` later.")
    if options.run_dir:
        (BATCH if batch else RUN).require_vacant(options.run_dir)
    opening = open_authors(author, observer, batch=batch, cost_limit=limits.max_cost or limits.task_cost)
    with (
        nullcontext(Authors(None)) if options.dry_run else opening as authors,
        open_evaluator(options.target, options.settings, observer) as evaluator,
    ):
        yield authors, evaluator


def _guarded(
    authors: Authors, evaluator: Evaluator, observer: Observer, steering: Steering
) -> AbstractContextManager[None]:
    return guarding(evaluator, observer, steering.language) if authors.is_paid else nullcontext()


def _search(job: Job, authors: Authors, evaluator: Evaluator, options: Options) -> None:
    try:
        job.search(authors, evaluator)
        job.conclude()
        update_requests(job.stored)
    except (KernelAgentError, KeyboardInterrupt) as error:
        flags = [*options.author.flags(authors.endpoint), *options.target.flags]
        command = wording.command("resume", job.stored.folder, *flags)
        error.add_note(f"The {'batch' if job.batch else 'run'} is stored. To go on: {command}")
        raise
