"""A batch's report, as a page or as a table."""

from pathlib import Path

from kernelagent.runs import wording
from kernelagent.runs.batch import table
from kernelagent.runs.batch import wording as batch_wording
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.report.page import SIGNATURE, Report, template, write_page
from kernelagent.runs.store import read_run


def render_batch_report(batch: Batch) -> str:
    result = batch_result(batch)
    winners = {task.task: best.code for task in result.tasks if task.run and (best := read_run(task.run).best)}
    return template("batch.html.jinja").render(
        name=batch.folder.absolute().name,
        manifest=batch.manifest,
        result=result,
        winners=winners,
        say=wording,
        words=batch_wording,
        signature=SIGNATURE,
    )


def write_batch_report(batch: Batch, output: Path | None = None) -> Report:
    if output and output.suffix.lower() == ".csv":
        return write_page(table.render_table(batch_result(batch)), batch.folder, output, table.SIGNATURE)
    return write_page(render_batch_report(batch), batch.folder, output)
