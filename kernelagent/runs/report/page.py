"""Writes the report of a run or a batch."""

import os
from pathlib import Path

import jinja2
from pydantic import BaseModel

from kernelagent.errors import UsageError
from kernelagent.runs import figures, wording
from kernelagent.runs.batch import table, workload_wording
from kernelagent.runs.batch import wording as batch_wording
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import batch_result, models_in
from kernelagent.runs.batch.workload import accelerated, read_survey
from kernelagent.runs.folder import Folder
from kernelagent.runs.record import Attempt, Run
from kernelagent.runs.report import chart, curves, tables
from kernelagent.runs.report.diff import unified_diff
from kernelagent.runs.result import models_of
from kernelagent.runs.store import read_run
from kernelagent.schema.floor import share_of_floor

DEFAULT_NAME = "report.html"
SIGNATURE = '<meta name="generator" content="kernelagent">'


class Report(BaseModel):
    path: Path


def _template(name: str) -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelagent.runs.report", "."),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["size"] = figures.size
    templates.globals.update(say=wording, figures=figures, tables=tables, diff=_diff, signature=SIGNATURE)
    return templates.get_template(name)


def render_report(run: Run) -> str:
    return _template("page.html.jinja").render(
        run=run,
        best=run.best,
        share=share_of_floor(run.preparation, run.best.result) if run.best and run.best.result else None,
        models=models_of(run),
        chart=chart.chart_of(run),
        frame=chart,
    )


def _render_batch(batch: Batch) -> str:
    result, survey = batch_result(batch), read_survey(batch)
    return _template("batch.html.jinja").render(
        name=batch.folder.absolute().name,
        manifest=batch.manifest,
        result=result,
        models=models_in(result.tasks),
        read_run=read_run,
        curves=curves.curves_of(read_run(task.run) for task in result.tasks if task.run),
        plot=curves,
        words=batch_wording,
        whole=survey and accelerated(batch, survey),
        told=workload_wording,
    )


def write_report(stored: Run | Batch, output: Path | None = None) -> Report:
    if not (output and output.suffix.lower() == ".csv"):
        page = render_report(stored) if isinstance(stored, Run) else _render_batch(stored)
        return _write(page, stored.folder, output, SIGNATURE)
    if isinstance(stored, Run):
        raise UsageError("A single run's report is HTML; only a batch has a table. Name an .html file with -o.")
    return _write(table.render_table(batch_result(stored)), stored.folder, output, table.SIGNATURE)


def _write(page: str, run: Path, output: Path | None, signature: str) -> Report:
    """Writes to `output`, or into the run's folder. Only an earlier report is ever replaced."""
    path = output or run / DEFAULT_NAME
    # A link that the user names is theirs to follow; one inside a run is not.
    real = Path(os.path.realpath(output)) if output else path
    folder = Folder(real.parent)
    if os.path.lexists(real) and not (real.is_file() and signature.encode() in _start(real)):
        raise UsageError(f"{path} exists and is not a report. Name another file with -o.")
    if not real.parent.is_dir():
        raise UsageError(f"There is no folder {path.parent} to write the report in.")
    folder.write(real.name, page)
    return Report(path=path)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def _diff(run: Run, attempt: Attempt) -> list[str]:
    parent = next((other for other in run.attempts if other.id == attempt.parent), None)
    if not (parent and parent.code and attempt.code):
        return []
    return unified_diff(parent.code.splitlines(), attempt.code.splitlines())
