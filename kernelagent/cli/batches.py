"""`batch`, and what the other commands do when they are given a batch or a folder of tasks."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

from typer import Argument, Option

from kernelagent.cli import groups as g
from kernelagent.cli import options as o
from kernelagent.cli.endings import WAITING, exit_with, working
from kernelagent.errors import MachineError, TaskError

if TYPE_CHECKING:
    from kernelagent.agent.options import Author, Target
    from kernelagent.cli.terminal.progress import Progress
    from kernelagent.runs.batch.record import Limits
    from kernelagent.runs.batch.result import BatchResult, TaskResult
    from kernelagent.runs.record import Steering
    from kernelagent.schema.settings import JudgeSettings

Patterns = list[str] | None


def batch(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Searched for tasks, with the folders inside.")],
    *,
    include: Annotated[Patterns, Option(metavar="PATTERN", help="Only tasks that fit, such as level1 or 19_*.")] = None,
    exclude: Annotated[Patterns, Option(metavar="PATTERN", help="Leave out tasks that fit. Both may repeat.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only qualify and profile the tasks; no LLM.")] = False,
    writing: g.Writing,
    guiding: g.Guiding,
    spending: g.Spending,
    batch_spending: g.BatchSpending,
    judging: g.Judging,
    where: g.Devices,
    run_dir: o.RunDir = None,
    json: o.Json = False,
) -> None:
    """Optimize every task under the folders."""
    with working(json) as progress:
        from kernelagent.agent.batch.optimize import optimize_batch
        from kernelagent.tasks.discovery import find_tasks

        target, author = where.target(), writing.author()
        result = optimize_batch(
            find_tasks(folders, include or [], exclude or []),
            judging.settings(),
            target,
            None if dry_run else author,
            batch_spending.limits(spending),
            run_dir,
            progress,
            guiding.steering(),
        )
    _conclude(result, target, author, progress, json)


def resume(path: Path, target: "Target", author: "Author", limits: "Limits", more: "Steering", json: bool) -> NoReturn:
    with working(json) as progress:
        from kernelagent.agent.batch.optimize import resume_batch

        result = resume_batch(path, target, author, limits, progress, more)
    _conclude(result, target, author, progress, json)


def check(tasks: Path, candidates: list[Path], settings: "JudgeSettings", target: "Target", json: bool) -> NoReturn:
    with working(json) as progress:
        from kernelagent.agent.batch.check import check_folders
        from kernelagent.cli.terminal import batch_views

        results = check_folders(tasks, candidates, settings, target, progress, progress.checked)
    batch_views.tasks(progress.screen, results)
    _exit_if_failed(results)
    if any(task.state == "refused" for task in results):
        sys.exit(TaskError.exit_code)
    verdicts = [verdict for task in results for verdict in task.attempts]
    exit_with(verdicts, passed=all(verdict.status == "ok" for verdict in verdicts))


def replay(path: Path, target: "Target", json: bool, *, only_best: bool, new_seeds: bool) -> NoReturn:
    with working(json) as progress:
        from kernelagent.agent.batch.replay import replay_batch
        from kernelagent.cli.terminal import batch_views, screen

        replayed = replay_batch(path, target, progress, only_best=only_best, new_seeds=new_seeds)
    batch_views.replay(progress.screen, replayed)
    if json:
        screen.print_json(replayed)
    _exit_if_failed(replayed.tasks)
    exit_with([verdict for task in replayed.tasks for verdict in task.attempts], passed=not replayed.changed)


def export(
    path: Path, output: Path, target: "Target", json: bool, *, format: Literal["module", "wheel", "plain"], force: bool
) -> NoReturn:
    with working(json) as progress:
        from kernelagent.agent.batch.export import export_batch
        from kernelagent.cli.terminal import batch_views, screen

        exported = export_batch(path, output, target, progress, format=format, force=force)
    batch_views.exported(progress.screen, exported)
    if json:
        screen.print_json(exported)
    sys.exit(1 if exported.errors else 0)


def _conclude(result: "BatchResult", target: "Target", author: "Author", progress: "Progress", json: bool) -> NoReturn:
    from kernelagent.cli.terminal import batch_views, screen
    from kernelagent.runs.batch.store import read_batch

    batch_views.summary(progress.screen, result, read_batch(result.run).manifest.endpoint, target, author)
    if json:
        screen.print_json(result)
    _exit_if_failed(result.tasks)
    if result.stop == "waiting":
        sys.exit(WAITING)
    sys.exit(0 if any(task.best or task.state == "qualified" for task in result.tasks) else 1)


def _exit_if_failed(tasks: "list[TaskResult]") -> None:
    if any(task.state == "failed" for task in tasks):
        sys.exit(MachineError.exit_code)
