"""The commands that search for one task."""

import sys
from typing import Annotated

from typer import Option

from kernelagent.cli import batches
from kernelagent.cli import groups as g
from kernelagent.cli import options as o
from kernelagent.cli.endings import conclude, stored, working
from kernelagent.errors import UsageError


def optimize(
    task: o.TaskFile,
    writing: g.Writing,
    guiding: g.Guiding,
    *,
    start_from: o.StartFrom = None,
    spending: g.Spending,
    judging: g.Judging,
    where: g.OneDeviceAndTensors,
    dry_run: Annotated[bool, Option("--dry-run", help="Profile the task, print what would be sent, and stop.")] = False,
    run_dir: o.RunDir = None,
    json: o.Json = False,
) -> None:
    """Search, and keep the fastest correct candidate."""
    with working(json) as progress:
        from kernelagent.agent import dry_run as dry
        from kernelagent.agent.optimize import optimize
        from kernelagent.cli.terminal import screen, views

        target, author, steering = where.target(), writing.author(), guiding.steering(start_from)
        terms = (task, judging.settings(), target, author, spending.budget())
        outcome = dry.dry_run(*terms, progress, steering) if dry_run else optimize(*terms, run_dir, progress, steering)
    if not isinstance(outcome, dry.DryRun):
        sys.exit(conclude(outcome, target, author, progress, json))
    views.dry_run(progress.screen, outcome, with_requests=not json)
    if json:
        screen.print_json(outcome)


def resume(
    run: o.RunName,
    writing: g.Writing,
    guiding: g.Guiding,
    *,
    start_from: o.StartFrom = None,
    spending: g.Spending,
    batch_spending: g.BatchSpending,
    where: g.Reopening,
    json: o.Json = False,
) -> None:
    """Go on with a run or a batch. Options left out stay as they were."""
    path, is_batch = stored(run)
    target, author, steering = where.target(), writing.author(), guiding.steering(start_from)
    if is_batch:
        batches.resume(path, target, author, batch_spending.limits(spending), steering, json)
    if batch_spending != g.BatchSpending():
        raise UsageError(f"--task-cost, --task-minutes and --max-requests are for a batch, and {path} is a single run.")
    with working(json) as progress:
        from kernelagent.agent.optimize import resume

        resumed = resume(path, target, author, spending.budget(), progress, steering)
    sys.exit(conclude(resumed, target, author, progress, json))
