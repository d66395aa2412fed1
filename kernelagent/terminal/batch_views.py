"""What the commands print of a batch."""

import textwrap
from typing import TYPE_CHECKING

from kernelagent.runs import wording
from kernelagent.runs.batch import wording as words
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import BatchReplay, BatchResult, TaskResult, summary_of
from kernelagent.terminal.screen import Part, Screen

if TYPE_CHECKING:
    from kernelagent.agent.batch.export import BatchExported

_STYLES = {"correct": "green", "qualified": "green", "none_correct": "red", "refused": "red"}


def describe(screen: Screen, batch: Batch) -> None:
    manifest, endpoint = batch.manifest, batch.manifest.endpoint
    facts = {
        "Batch": str(batch.folder),
        "Tasks": f"{len(manifest.tasks)}, {manifest.settings.precision} precision, {manifest.settings.mode} mode",
    }
    if not manifest.dry_run:
        facts["Replies"] = f"{endpoint.model} at {endpoint.base_url}" if endpoint else "from files"
        facts["Budget"] = words.limits(manifest.limits)
    for label, value in facts.items():
        screen.line((f"{label:11}", "dim"), value)


def ended(screen: Screen, task: TaskResult) -> None:
    detail = wording.gist(task.best) if task.best else f"eager {wording.milliseconds(task.eager_ms)}"
    screen.line(
        (task.task, "bold"), ": ", _state(task), ", ", textwrap.shorten(task.error, 200) if task.error else detail
    )


def tasks(screen: Screen, tasks: list[TaskResult], *, dry_run: bool = False) -> None:
    heading, *rows = words.task_rows(tasks, dry_run=dry_run)
    screen.line()
    screen.table([[*heading], *([row[0], _state(task), *row[2:]] for row, task in zip(rows, tasks, strict=True))])
    for task in tasks:
        if task.error:
            screen.line()
            screen.line((task.task, "bold"), ": ", _state(task))
            screen.line(textwrap.indent(task.error.rstrip(), "    "))
    if not dry_run:
        for title, table in words.score_tables(summary_of(tasks)).items():
            screen.line()
            screen.line((title, "bold"))
            screen.table([[*row] for row in table])
        screen.line()
        screen.line((words.METHOD, "dim"))
    screen.line()
    screen.line((words.states(tasks), "bold"), f" Measured on: {words.devices(tasks)}.")


def summary(screen: Screen, result: BatchResult) -> None:
    tasks(screen, result.tasks, dry_run=result.dry_run)
    screen.line(f"{words.STOPS[result.stop]} Spent: {wording.spent(result.summary.overall.usage)}.")
    screen.line()
    screen.line("Next:")
    for purpose, command in _next_steps(result).items():
        screen.line("  ", (command, "cyan"), (f"  # {purpose}", "dim"))


def _next_steps(result: BatchResult) -> dict[str, str]:
    steps = {"see it in a browser": wording.command("report", result.run)}
    if result.summary.overall.correct:
        steps["write the winners"] = wording.command("export", result.run, "-o", "fast")
    if result.stop in ("cost", "minutes"):
        steps["go on, with a larger N"] = wording.command("resume", result.run, f"--max-{result.stop}", "N")
    elif not result.stop or any(task.state == "failed" for task in result.tasks):
        steps["finish it"] = wording.command("resume", result.run)
    elif result.dry_run:
        steps["optimize these tasks"] = wording.command("resume", result.run, "--model", "MODEL")
    return steps


def replay(screen: Screen, replay: BatchReplay) -> None:
    tasks(screen, replay.tasks)
    for task, ids in replay.changed.items():
        screen.line((f"{task}: the status changed for {', '.join(ids)}.", "bold"))
    if not replay.changed:
        screen.line(("No status changed.", "bold"))


def exported(screen: Screen, result: "BatchExported") -> None:
    for task, each in result.exported.items():
        screen.line(f"Wrote {each.path}: {wording.gist(each.verdict)}")
        for warning in each.warnings:
            screen.line(("Warning: ", "yellow"), f"{task}: {warning}")
    for task, error in result.errors.items():
        screen.line((task, "bold"), ": ", ("not written. ", "red"), error)
    counts = f"{len(result.exported)} written, {len(result.errors)} failed"
    screen.line((f"{counts}, {len(result.skipped)} with no correct candidate.", "bold"))


def listed(result: BatchResult) -> list[Part]:
    """The last two cells of its row among the runs."""
    attempts = sum(len(task.attempts) for task in result.tasks)
    return [str(attempts), f"a batch of {words.states(result.tasks)[:-1]}" + " (unfinished)" * (not result.stop)]


def _state(task: TaskResult) -> Part:
    return words.state(task), _STYLES.get(task.state, "yellow")
