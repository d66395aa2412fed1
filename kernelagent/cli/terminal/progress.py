"""The view of work under way: a line for each verdict, and in a terminal a live status below them."""

import sys
import time
from typing import Self

from pydantic import BaseModel
from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner

from kernelagent.agent.observer import Observer
from kernelagent.cli.terminal import batch_views, views, workload_views
from kernelagent.cli.terminal.screen import Screen, print_json, status, text
from kernelagent.errors import KernelAgentError
from kernelagent.runs import wording
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import TaskResult
from kernelagent.runs.batch.workload import surveyed
from kernelagent.runs.catalog import stored_result
from kernelagent.runs.exchange import Usage
from kernelagent.runs.record import Attempt, Run, total_usage
from kernelagent.schema.verdict import Verdict
from kernelagent.schema.workload import Survey


class Progress(Observer):
    def __init__(self, *, json: bool) -> None:
        self.screen = Screen(sys.stderr if json else sys.stdout)
        self._json = json
        self.stored: Run | Batch | None = None
        self._due = 0
        self._ended: list[bool] = []
        """For each task of a batch that has had its turn, whether it went well."""
        self._replies: list[Usage] = []
        self._written: dict[str, int] = {}
        """The characters of each reply that is arriving."""
        self._told: set[str] = set()
        self._stage, self._detail, self._since = "Starting", "", time.monotonic()
        self._spinner = Spinner("dots" if self.screen.console.encoding.startswith("utf") else "line")
        self._live = Live(
            console=self.screen.console,
            get_renderable=self._status,
            # Seldom, because drawing takes a core from a measurement on the CPU.
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._is_live = self.screen.console.is_interactive
        self._has_ended = False
        """After Ctrl-C, the calls that were under way may still tell of a stage."""

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """With `json`, a run that is cut short is printed as far as it got."""
        self._has_ended = True
        self._live.stop()
        if self._json and self.stored and isinstance(error, KernelAgentError | KeyboardInterrupt):
            print_json(stored_result(self.stored))

    def output(self, result: BaseModel) -> None:
        if self._json:
            print_json(result)

    def started(self, stored: Run | Batch, tasks: int = 1) -> None:
        self.stored, self._due = stored, tasks
        views.describe(self.screen, stored)
        if isinstance(stored, Batch):
            self.stage(f"{'Qualifying' if stored.manifest.dry_run else 'Working on'} {tasks} of the tasks")
        elif stored.answered:
            self.screen.facts({"Stored": f"{len(stored.answered)} of the attempts; {wording.spent(stored.usage)}"})

    def surveyed(self, survey: Survey) -> None:
        workload_views.survey(self.screen, surveyed(survey))

    def stage(self, text: str) -> None:
        if not (self._is_live or self._has_ended) and text != self._stage:
            self.screen.line(f"{text}...")
        self._stage, self._detail, self._since = text, "", time.monotonic()
        self._written = {}

    def writing(self, id: str, characters: int) -> None:
        self._written = self._written | {id: characters}
        self._detail = f", {sum(self._written.values()):,} characters"

    def note(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.screen.line(("Note: ", "yellow"), text)

    def task_ended(self, result: TaskResult) -> None:
        self._ended.append(result.state in ("correct", "qualified"))
        batch_views.ended(self.screen, result)

    def judged(self, attempt: Attempt, task: str = "") -> None:
        label = f"{task} {attempt.id}".lstrip()
        if attempt.reply and not attempt.recheck:
            self._replies.append(attempt.reply.usage)
        if verdict := attempt.result:
            name, style = status(verdict.status)
            why = "second check" if attempt.recheck else wording.goal(attempt)
            gist = wording.gist(verdict) + f", with {wording.constants(attempt.constants)}" * bool(attempt.constants)
            self.screen.line((label, "bold"), f"  {why:12}  ", (f"{name:13}", style), "  ", gist)
            for note in verdict.notes:
                self.note(note)

    def checked(self, verdict: Verdict) -> None:
        """It is output, and not progress."""
        if not self._json:
            views.verdict(self.screen, verdict)
            return
        # Both streams may be one terminal, where the status would be drawn over this line.
        self._live.stop()
        print_json(verdict)
        self.__enter__()

    def _status(self) -> Group:
        waited = f"  {time.monotonic() - self._since:.0f} s{self._detail}"
        self._spinner.update(text=text(self._stage, (waited, "dim")))
        if isinstance(self.stored, Batch):
            good = f"{sum(self._ended)} {'qualified' if self.stored.manifest.dry_run else 'correct'}"
            spent = f"{len(self._replies)} attempts | {wording.spent(total_usage(self._replies))}"
            return Group(self._spinner, text((f"  {len(self._ended)} of {self._due} tasks, {good} | {spent}", "dim")))
        if not (run := self.stored):
            return Group(self._spinner)
        best = run.best
        timing = best.result.timing if best and best.result else None
        lead = f"best {best.id}, {timing.speedup:.2f}x" if best and timing else "none correct yet"
        totals = f"  {len(run.answered)} of {run.header.budget.attempts} attempts | {lead} | {wording.spent(run.usage)}"
        return Group(self._spinner, text((totals, "dim")))
