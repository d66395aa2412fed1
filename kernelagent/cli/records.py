"""The commands that only read what is stored."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernelagent.cli import options as o


def runs(json: o.Json = False) -> None:
    """List the runs and batches under ./runs, oldest first."""
    from kernelagent.cli.terminal import listing, screen
    from kernelagent.runs.catalog import read_stored_runs

    if json:
        listing.as_json(screen.Screen(sys.stderr), read_stored_runs())
    else:
        listing.as_table(screen.Screen(sys.stdout), read_stored_runs())


def show(
    run: o.RunName,
    attempt: Annotated[
        str | None,
        Argument(metavar="[ID]", help="Print its prompt, reply, code and feedback. For a batch, a task's name."),
    ] = None,
    json: o.Json = False,
) -> None:
    """Print a run's attempts, all of one attempt, or a batch's summary."""
    from kernelagent.runs.batch.result import find_task
    from kernelagent.runs.batch.store import is_batch, read_batch
    from kernelagent.runs.catalog import find_run

    path = find_run(run)
    if not is_batch(path):
        _show_run(path, attempt, json)
    elif attempt is None:
        _show_batch(path, json)
    else:
        _show_run(find_task(read_batch(path), attempt), None, json)


def _show_run(path: Path, attempt: str | None, json: bool) -> None:
    from kernelagent.cli.terminal import screen, views
    from kernelagent.runs.result import result_of
    from kernelagent.runs.store import read_run

    stored = read_run(path)
    if json:
        screen.print_json(result_of(stored) if attempt is None else stored.attempt(attempt))
    elif attempt is None:
        views.overview(screen.Screen(sys.stdout), stored)
    else:
        views.attempt(screen.Screen(sys.stdout), stored.attempt(attempt))


def _show_batch(path: Path, json: bool) -> None:
    from kernelagent.agent.options import Author, Target
    from kernelagent.cli.terminal import batch_views, screen
    from kernelagent.runs.batch.result import batch_result
    from kernelagent.runs.batch.store import read_batch

    batch = read_batch(path)
    if json:
        screen.print_json(batch_result(batch))
    else:
        batch_views.describe(screen.Screen(sys.stdout), batch)
        batch_views.summary(screen.Screen(sys.stdout), batch_result(batch), batch.manifest.endpoint, Target(), Author())


def report(
    run: o.RunName,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="By default, report.html in the run's folder. A .csv gets a batch's summary.",
        ),
    ] = None,
    json: o.Json = False,
) -> None:
    """Write a run or a batch as one self-contained HTML page."""
    from kernelagent.cli.terminal import screen
    from kernelagent.runs.batch.store import is_batch, read_batch
    from kernelagent.runs.catalog import find_run
    from kernelagent.runs.report.batch import write_batch_report
    from kernelagent.runs.report.page import write_report
    from kernelagent.runs.store import read_run

    path = find_run(run)
    written = write_batch_report(read_batch(path), output) if is_batch(path) else write_report(read_run(path), output)
    if json:
        screen.print_json(written)
    else:
        screen.Screen(sys.stdout).line(f"Wrote {written.path}")
