"""The commands that only read what is stored. Each gives its exit status."""

import sys
from pathlib import Path

from pydantic import BaseModel

from kernelagent.agent.options import Author, Target
from kernelagent.cli.terminal import figures, views, workload_views
from kernelagent.cli.terminal.screen import Part, Screen, print_json
from kernelagent.errors import UsageError
from kernelagent.runs.batch import wording as words
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import batch_result, find_task
from kernelagent.runs.batch.workload import Accelerated
from kernelagent.runs.batch.workload_wording import headline
from kernelagent.runs.catalog import find_run, read_stored, read_stored_runs, stored_result
from kernelagent.runs.record import Run
from kernelagent.runs.report.page import write_report
from kernelagent.runs.store import read_run

_UNFINISHED = {None: " (unfinished)", "waiting": " (waiting for replies)"}


class Skill(BaseModel):
    text: str


def skill(json: bool) -> int:
    text = Path(__file__).with_name("SKILL.md").read_text(encoding="utf-8")
    if json:
        print_json(Skill(text=text))
    else:
        Screen(sys.stdout).line(text.rstrip())
    return 0


def runs(json: bool) -> int:
    found = read_stored_runs()
    if json:
        for stored in found.values():
            if isinstance(stored, UsageError):
                Screen(sys.stderr).line(str(stored))
            else:
                print_json(stored_result(stored))
    elif found:
        rows = ([path.name, *_listed(stored)] for path, stored in found.items())
        Screen(sys.stdout).table([["Run", "Device", "Attempts", "Best"], *rows])
    else:
        Screen(sys.stdout).line("There are no runs under ./runs. `kernelagent demo` makes one.")
    return 0


def _listed(stored: Run | Batch | UsageError) -> list[Part]:
    if isinstance(stored, UsageError):
        return ["", "", (str(stored), "red")]
    state = _UNFINISHED.get(stored.header.stop, "")
    if isinstance(stored, Batch):
        tasks = batch_result(stored).tasks
        attempts = sum(len(task.attempts) for task in tasks)
        whole = stored_result(stored)
        best = headline(whole) if isinstance(whole, Accelerated) else f"a batch of {words.states(tasks)}"
        return [stored.manifest.kind, str(attempts), best + state]
    best = figures.gist(stored.best.result) if stored.best and stored.best.result else "none correct"
    return [stored.machine.kind, str(len(stored.answered)), best + state]


def show(run: str, attempt: str | None, json: bool) -> int:
    stored, screen = read_stored(find_run(run)), Screen(sys.stdout)
    if isinstance(stored, Batch) and attempt is not None:
        stored, attempt = read_run(find_task(stored, attempt)), None
    if isinstance(stored, Run) and attempt is not None:
        if json:
            print_json(stored.attempt(attempt))
        else:
            views.attempt(screen, stored.attempt(attempt))
    elif json:
        print_json(stored_result(stored))
    elif isinstance(whole := stored_result(stored), Accelerated):
        views.describe(screen, stored)
        workload_views.survey(screen, whole)
    else:
        views.describe(screen, stored)
        if isinstance(stored, Run):
            views.attempts(screen, stored)
        views.summary(screen, stored, Target(), Author())
    return 0


def report(run: str, output: Path | None, json: bool) -> int:
    written = write_report(read_stored(find_run(run)), output)
    if json:
        print_json(written)
    else:
        Screen(sys.stdout).line(f"Wrote {written.path}")
    return 0
