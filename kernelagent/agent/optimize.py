"""Starts a run, or takes one up again."""

from contextlib import ExitStack, nullcontext
from datetime import UTC, datetime
from pathlib import Path

from kernelagent import __version__
from kernelagent.agent.authors import NoReplies, open_inbox, open_llm
from kernelagent.agent.batch.requests import write_run_requests
from kernelagent.agent.evaluators import evaluator_for, open_evaluator, prepare
from kernelagent.agent.guard import guarding
from kernelagent.agent.llm.interface import LLM
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author, Target, updated
from kernelagent.agent.search.loop import search
from kernelagent.agent.search.resuming import has_work, note_if_late, settle_on
from kernelagent.agent.search.strategy import spent_budget
from kernelagent.agent.steering import combined
from kernelagent.errors import KernelAgentError, UsageError
from kernelagent.runs import wording
from kernelagent.runs.catalog import enlist, new_folder
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Bench, Budget, Header, Run, Steering
from kernelagent.runs.store import Store, create_run, open_run, require_vacant
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.tasks.files import read_task

UNSTEERED = Steering()


def optimize(
    path: Path,
    settings: JudgeSettings,
    target: Target,
    author: Author,
    budget: Budget,
    run_dir: Path | None,
    observer: Observer,
    steering: Steering = UNSTEERED,
) -> Run:
    """Whatever can be refused is refused before the folder is made and a token is spent."""
    task = read_task(path)
    author.require_fit_to_begin()
    if run_dir:
        require_vacant(run_dir)
    with open_llm(author, budget, observer) as (llm, endpoint), open_evaluator(target, settings, observer) as evaluator:
        bench = _prepare(evaluator, task, llm, observer)
        header = new_header(task, settings, endpoint, budget, steering)
        with create_run(run_dir or new_folder(task), header, task, bench) as store:
            enlist(store.run.folder, observer.note)
            return _search(store, llm, evaluator, target, author, observer)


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
        steering=combined(UNSTEERED, steering),
    )


def resume(
    path: Path, target: Target, author: Author, limits: Budget, observer: Observer, more: Steering = UNSTEERED
) -> Run:
    """Those of `limits` that were set replace the run's own."""
    with open_run(path) as store, ExitStack() as stack:
        run, endpoint = store.run, store.run.header.endpoint
        if inbox := open_inbox(author, endpoint, observer):
            inbox.deliver(store)
            inbox.report()
            write_run_requests(run, endpoint)
        budget, steering = updated(run.header.budget, limits), combined(run.header.steering, more)
        note_if_late(more, observer, is_pending=bool(run.pending))
        offline = author.is_offline(endpoint)
        llm: LLM = NoReplies()
        if offline or _may_ask(run, author, budget, steering):
            llm, endpoint = stack.enter_context(open_llm(author, budget, observer, stored=endpoint))
        if offline and not (
            has_work(run, budget, steering, author.endpoint.model, offline=True) or target.adds_to(run.preparation)
        ):
            store.save_header(budget=budget, steering=steering, endpoint=endpoint)
            write_run_requests(run, endpoint)
            return run
        _require_the_same_data(run, target)
        evaluator = stack.enter_context(evaluator_for(run, target))
        bench = _prepare(evaluator, run.task, llm, observer)
        store.save_header(budget=budget, steering=steering, endpoint=endpoint, stop=None)
        settle_on(store, bench, observer)
        return _search(store, llm, evaluator, target, author, observer)


def _prepare(evaluator: Evaluator, task: Task, llm: LLM, observer: Observer) -> Bench:
    is_paid = llm.limit is None  # Only replies that are stored already have a limit.
    with guarding(evaluator, observer) if is_paid else nullcontext():
        return prepare(evaluator, task, observer)


def _may_ask(run: Run, author: Author, budget: Budget, steering: Steering) -> bool:
    """A run that has ended needs no model, unless the options say that it is to go on."""
    header = run.header
    is_steered = header.endpoint is not None and steering != header.steering
    has_ended = header.stop not in (None, "cost", "minutes")  # Those limits may have been its batch's.
    finished = has_ended and author == Author() and not (budget.exceeds(header.budget) or is_steered)
    return not (finished or spent_budget(run, budget))


def _require_the_same_data(run: Run, target: Target) -> None:
    if lacking := target.lacks(run.preparation):
        raise UsageError(
            f"This run's candidates are checked on your own tensors, which are never stored. Pass {lacking} again. "
            "To go on without them, begin a new run with --start-from and this run's best.py."
        )


def _search(store: Store, llm: LLM, evaluator: Evaluator, target: Target, author: Author, observer: Observer) -> Run:
    run = store.run
    try:
        observer.started(run)
        search(store, llm, evaluator, observer)
        write_run_requests(run, run.header.endpoint)
    except (KernelAgentError, KeyboardInterrupt) as error:
        flags = [*author.flags(run.header.endpoint), *target.flags]
        error.add_note(f"The run is stored. To go on: {wording.command('resume', run.folder, *flags)}")
        raise
    return run
