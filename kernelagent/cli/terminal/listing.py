"""What `runs` prints."""

from pathlib import Path

from kernelagent.cli.terminal import batch_views, figures
from kernelagent.cli.terminal.screen import Part, Screen, print_json
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.record import Run
from kernelagent.runs.result import result_of

_OPEN = {None: " (unfinished)", "waiting": " (waiting for replies)"}


def as_table(screen: Screen, runs: dict[Path, Run | Batch | UsageError]) -> None:
    if not runs:
        screen.line("There are no runs under ./runs. `kernelagent demo` makes one.")
        return
    rows: list[list[Part]] = [["Run", "Device", "Attempts", "Best"]]
    for path, run in runs.items():
        if isinstance(run, UsageError):
            rows.append([path.name, "", "", (str(run), "red")])
            continue
        if isinstance(run, Batch):
            rows.append([path.name, run.manifest.kind, *batch_views.listed(batch_result(run))])
            continue
        best = figures.gist(run.best.result) if run.best and run.best.result else "none correct"
        rows.append([path.name, run.machine.kind, str(len(run.answered)), best + _OPEN.get(run.header.stop, "")])
    screen.table(rows)


def as_json(errors: Screen, runs: dict[Path, Run | Batch | UsageError]) -> None:
    for run in runs.values():
        if isinstance(run, UsageError):
            errors.line(str(run))
        else:
            print_json(batch_result(run) if isinstance(run, Batch) else result_of(run))
