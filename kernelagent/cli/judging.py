"""The commands that judge code which is there already."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from kernelagent.cli import batches
from kernelagent.cli import groups as g
from kernelagent.cli import options as o
from kernelagent.cli.endings import exit_with, require_linux, stored, working
from kernelagent.errors import UsageError

if TYPE_CHECKING:
    from kernelagent.agent.options import Target
    from kernelagent.runs.record import Run


def check(
    task: Annotated[Path, Argument(metavar="TASK.py", help="A task, or a folder of tasks.")],
    candidates: Annotated[
        list[Path],
        Argument(
            metavar="CANDIDATE.py...",
            help="Each defines ModelNew. For a folder of tasks, a folder of them in KernelBench's naming.",
        ),
    ],
    judging: g.Judging,
    where: g.DevicesAndTensors,
    json: o.Json = False,
) -> None:
    """Judge candidates written elsewhere; no LLM."""
    require_linux()
    settings, target = judging.settings("both"), where.target()
    if task.is_dir():
        batches.check(task, candidates, settings, target, json)
    with working(json) as progress:
        from kernelagent.agent.check import check

        verdicts = check(task, candidates, settings, target, progress, on_verdict=progress.checked)
    exit_with(verdicts, passed=all(verdict.status == "ok" for verdict in verdicts))


def replay(
    run: o.RunName,
    *,
    best: Annotated[bool, Option("--best", help="Only the best attempt.")] = False,
    new_seeds: Annotated[bool, Option("--new-seeds", help="Draw new inputs in place of the recorded ones.")] = False,
    where: g.Reopening,
    json: o.Json = False,
) -> None:
    """Judge the stored replies again, here; no LLM."""
    path, is_batch = stored(run)
    target = where.target()
    if is_batch:
        batches.replay(path, target, json, only_best=best, new_seeds=new_seeds)
    with working(json) as progress:
        from kernelagent.agent.replay import replay
        from kernelagent.cli.terminal import screen, views
        from kernelagent.runs.store import read_run

        recorded = read_run(path)
        for note in _unchecked(recorded, target):
            progress.note(note)
        replayed = replay(path, target, progress, only_best=best, new_seeds=new_seeds)
    views.replay(progress.screen, replayed, recorded)
    if json:
        screen.print_json(replayed)
    exit_with(replayed.verdicts, passed=not replayed.changed)


def export(
    run: o.RunName,
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="The file; for a batch, a folder.")],
    *,
    format: Annotated[
        Literal["module", "wheel", "plain"],
        Option(help="module: a drop-in for Model. wheel: that, built, for -o DIR/NAME. plain: the bare candidate."),
    ] = "module",
    attempt: Annotated[str | None, Option(metavar="ID", help="Another attempt than the best.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite the file.")] = False,
    where: g.Reopening,
    json: o.Json = False,
) -> None:
    """Write the best solution as one file; for a batch, one for each task."""
    path, is_batch = stored(run)
    target = where.target()
    if is_batch:
        if attempt is not None:
            raise UsageError(f"--attempt is for a single run. Export one of those under {path / 'tasks'}.")
        batches.export(path, output, target, json, format=format, force=force)
    with working(json) as progress:
        from kernelagent.agent.evaluators import evaluator_for
        from kernelagent.cli.terminal import screen, views
        from kernelagent.export.writing import export
        from kernelagent.runs.store import read_run

        recorded = read_run(path)
        progress.stage("Building the export as its user will, and checking it")
        exported = export(
            recorded,
            output,
            format=format,
            attempt=attempt,
            force=force,
            open_evaluator=lambda: evaluator_for(recorded, target),
        )
    exported.warnings += _unchecked(recorded, target)
    views.exported(progress.screen, exported)
    if json:
        screen.print_json(exported)


def _unchecked(run: "Run", target: "Target") -> list[str]:
    """No error, since whoever is sent a run may not have its author's tensors."""
    if lacking := target.lacks(run.preparation):
        return [f"The run was checked on its author's own tensors too, and this check is without them. Pass {lacking}."]
    return []
