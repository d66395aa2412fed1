"""`batch`, and what the other commands do when they are given a batch or a folder of tasks."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

from typer import Argument, Option

from kernelagent.cli import options as o
from kernelagent.cli.endings import exit_with, working
from kernelagent.errors import MachineError, TaskError

if TYPE_CHECKING:
    from kernelagent.agent.options import Author, Target
    from kernelagent.runs.batch.record import Limits
    from kernelagent.runs.batch.result import BatchResult, TaskResult
    from kernelagent.sandbox.settings import JudgeSettings
    from kernelagent.terminal.progress import Progress

Patterns = list[str] | None


def batch(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Searched for tasks, with the folders inside.")],
    include: Annotated[Patterns, Option(metavar="PATTERN", help="Only tasks that fit, such as level1 or 19_*.")] = None,
    exclude: Annotated[Patterns, Option(metavar="PATTERN", help="Leave out tasks that fit. Both may repeat.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only qualify the tasks and time them; no LLM.")] = False,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    temperature: o.Temperature = None,
    max_tokens: o.MaxTokens = None,
    reasoning_effort: o.Effort = None,
    context: o.Context = None,
    extra_body: o.ExtraBody = None,
    replies: Annotated[Path | None, Option(metavar="PATH", help="Holds a folder of replies for each task.")] = None,
    attempts: Annotated[int | None, Option(metavar="N", help="Replies for each task.  [default: 10]")] = None,
    max_cost: Annotated[float | None, Option(metavar="USD", help="For the whole batch.")] = None,
    max_minutes: Annotated[float | None, Option(metavar="M", help="For the whole batch.")] = None,
    task_cost: o.TaskCost = None,
    task_minutes: o.TaskMinutes = None,
    max_requests: o.MaxRequests = None,
    device: o.Devices = "auto",
    ray: o.Ray = None,
    precision: o.Precision = "strict",
    mode: o.Mode = "eval",
    baseline: o.Baseline = "both",
    timeout: o.Timeout = None,
    unconfined: o.Unconfined = False,
    run_dir: o.RunDir = None,
    json: o.Json = False,
) -> None:
    """Optimize every task under the folders."""
    with working(json) as progress:
        from kernelagent.agent.batch.optimize import optimize_batch
        from kernelagent.agent.options import Target, checked
        from kernelagent.sandbox.settings import JudgeSettings
        from kernelagent.tasks.discovery import find_tasks

        author = o.author(model, base_url, temperature, max_tokens, reasoning_effort, context, extra_body, replies)
        result = optimize_batch(
            find_tasks(folders, include or [], exclude or []),
            checked(JudgeSettings, precision=precision, mode=mode, baseline=baseline, timeout=timeout),
            Target(device=device, ray=ray, unconfined=unconfined),
            None if dry_run else author,
            o.limits(attempts, max_cost, max_minutes, task_cost, task_minutes, max_requests),
            run_dir,
            progress,
        )
    _conclude(result, progress, json)


def resume(path: Path, target: "Target", author: "Author", limits: "Limits", json: bool) -> NoReturn:
    with working(json) as progress:
        from kernelagent.agent.batch.optimize import resume_batch

        result = resume_batch(path, target, author, limits, progress)
    _conclude(result, progress, json)


def check(tasks: Path, candidates: list[Path], settings: "JudgeSettings", target: "Target", json: bool) -> NoReturn:
    with working(json) as progress:
        from kernelagent.agent.batch.check import check_folders
        from kernelagent.terminal import batch_views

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
        from kernelagent.terminal import batch_views, screen

        replayed = replay_batch(path, target, progress, only_best=only_best, new_seeds=new_seeds)
    batch_views.replay(progress.screen, replayed)
    if json:
        screen.print_json(replayed)
    _exit_if_failed(replayed.tasks)
    exit_with([verdict for task in replayed.tasks for verdict in task.attempts], passed=not replayed.changed)


def export(
    path: Path, output: Path, target: "Target", json: bool, *, format: Literal["module", "plain"], force: bool
) -> NoReturn:
    with working(json) as progress:
        from kernelagent.agent.batch.export import export_batch
        from kernelagent.terminal import batch_views, screen

        exported = export_batch(path, output, target, progress, format=format, force=force)
    batch_views.exported(progress.screen, exported)
    if json:
        screen.print_json(exported)
    sys.exit(1 if exported.errors else 0)


def _conclude(result: "BatchResult", progress: "Progress", json: bool) -> NoReturn:
    from kernelagent.terminal import batch_views, screen

    batch_views.summary(progress.screen, result)
    if json:
        screen.print_json(result)
    _exit_if_failed(result.tasks)
    sys.exit(0 if any(task.best or task.state == "qualified" for task in result.tasks) else 1)


def _exit_if_failed(tasks: "list[TaskResult]") -> None:
    if any(task.state == "failed" for task in tasks):
        sys.exit(MachineError.exit_code)
