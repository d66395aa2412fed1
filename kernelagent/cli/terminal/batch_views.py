"""What the commands print of a batch."""

import textwrap
from typing import TYPE_CHECKING

from kernelagent.agent.options import Author, Target
from kernelagent.cli.terminal import figures, next_steps
from kernelagent.cli.terminal.screen import Part, Screen
from kernelagent.runs import wording
from kernelagent.runs.batch import wording as words
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import BatchReplay, TaskResult, batch_result, summary_of

if TYPE_CHECKING:
    from kernelagent.agent.batch.export import BatchExported

_STYLES = {"correct": "green", "qualified": "green", "none_correct": "red", "refused": "red"}


def ended(screen: Screen, task: TaskResult) -> None:
    detail = figures.gist(task.best) if task.best else f"eager {wording.milliseconds(task.eager_ms)}"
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
    for task in tasks:
        if task.best and (slower := figures.slowdown(task.best)):
            screen.line((task.task, "bold"), ": ", (slower, "bold red"))
    if any(task.attempts or task.best for task in tasks):
        for title, table in words.score_tables(summary_of(tasks)).items():
            screen.line()
            screen.line((title, "bold"))
            screen.table([[*row] for row in table])
        screen.line()
        screen.line((words.METHOD, "dim"))
    screen.line()
    devices = words.devices(tasks)
    screen.line((f"{words.states(tasks)}.", "bold"), f" Measured on: {devices}." * bool(devices))


def summary(screen: Screen, batch: Batch, target: Target, author: Author) -> None:
    result, endpoint = batch_result(batch), batch.manifest.endpoint
    tasks(screen, result.tasks, dry_run=result.dry_run)
    screen.line(f"{words.STOPS[result.stop]} Spent: {wording.spent(result.summary.overall.usage)}.")
    if result.stop == "waiting":
        next_steps.how_to_answer(screen, result.run, endpoint)
    next_steps.show(screen, next_steps.for_batch(result, endpoint, target, author))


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


def _state(task: TaskResult) -> Part:
    return words.state(task), _STYLES.get(task.state, "yellow")
