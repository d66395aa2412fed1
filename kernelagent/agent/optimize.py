"""Starts a run, or takes one up again."""

from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from kernelagent import __version__
from kernelagent.agent.authors import NoReplies, open_llm
from kernelagent.agent.evaluators import evaluator_for, open_evaluator, prepare
from kernelagent.agent.llm import LLM
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author, Target, checked
from kernelagent.agent.search import search
from kernelagent.agent.strategy import spent_budget
from kernelagent.errors import KernelAgentError
from kernelagent.runs import wording
from kernelagent.runs.catalog import new_folder
from kernelagent.runs.record import Budget, Header, Run
from kernelagent.runs.store import Store, create_run, open_run, require_vacant
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.sandbox.settings import JudgeSettings
from kernelagent.tasks.files import read_task


def optimize(
    path: Path,
    settings: JudgeSettings,
    target: Target,
    author: Author,
    budget: Budget,
    run_dir: Path | None,
    observer: Observer,
) -> Run:
    """Whatever can be refused is refused before the folder is made and a token is spent."""
    task = read_task(path)
    if run_dir:
        require_vacant(run_dir)
    with open_llm(author, budget, observer) as (llm, endpoint), open_evaluator(target, settings, observer) as evaluator:
        bench = prepare(evaluator, task, observer)
        header = Header(
            version=__version__,
            created=datetime.now(UTC),
            task=task.filename,
            helpers=list(task.helpers),
            settings=settings,
            endpoint=endpoint,
            budget=budget,
        )
        with create_run(run_dir or new_folder(task), header, task, bench) as store:
            return _search(store, llm, evaluator, target, author, observer)


def resume(path: Path, target: Target, author: Author, limits: Budget, observer: Observer) -> Run:
    """Those of `limits` that were set replace the run's own."""
    with open_run(path) as store, ExitStack() as stack:
        run, endpoint = store.run, store.run.header.endpoint
        budget = checked(Budget, **run.header.budget.model_dump() | limits.model_dump(exclude_unset=True))
        finished = run.header.stop and author == Author() and budget == run.header.budget
        llm: LLM = NoReplies()
        if not (finished or spent_budget(run, budget)):
            llm, endpoint = stack.enter_context(open_llm(author, budget, observer, stored=endpoint))
        evaluator = stack.enter_context(evaluator_for(run, target))
        bench = prepare(evaluator, run.task, observer)
        store.save_header(budget=budget, endpoint=endpoint, stop=None)
        if bench.machine != run.machine:
            observer.note("The device or its software differs from the run's, so its candidates are measured again.")
            store.change_bench(bench)
        return _search(store, llm, evaluator, target, author, observer)


def _search(store: Store, llm: LLM, evaluator: Evaluator, target: Target, author: Author, observer: Observer) -> Run:
    try:
        observer.started(store.run)
        search(store, llm, evaluator, observer)
    except (KernelAgentError, KeyboardInterrupt) as error:
        flags = [*author.flags(store.run.header.endpoint), *target.flags]
        error.add_note(f"The run is stored. To go on: {wording.command('resume', store.run.folder, *flags)}")
        raise
    return store.run
