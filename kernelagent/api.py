"""The Python API. Each keyword is the command line's option of the same name.

Nothing is printed: progress goes to the logger `kernelagent`, and failures are raised as `KernelAgentError`.
"""

import logging
from os import PathLike
from pathlib import Path

from pydantic import JsonValue

from kernelagent.agent import check as checking
from kernelagent.agent import optimize as optimizing
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author, Target, checked
from kernelagent.errors import KernelAgentError
from kernelagent.runs import wording
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Attempt, Budget, Run
from kernelagent.runs.result import Result, result_of
from kernelagent.sandbox.settings import Baseline, JudgeSettings, Mode, Precision
from kernelagent.sandbox.verdict import Verdict

__all__ = ["KernelAgentError", "Result", "Verdict", "check", "optimize"]

_log = logging.getLogger("kernelagent")


def optimize(
    task: str | PathLike[str],
    *,
    model: str | None = None,
    base_url: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    reasoning_effort: str | None = None,
    context: int | None = None,
    extra_body: dict[str, JsonValue] | None = None,
    replies: str | PathLike[str] | None = None,
    attempts: int | None = None,
    max_cost: float | None = None,
    max_minutes: float | None = None,
    run_dir: str | PathLike[str] | None = None,
    device: str = "auto",
    precision: Precision = "strict",
    mode: Mode = "eval",
    baseline: Baseline = "both",
    timeout: float | None = None,
    unconfined: bool = False,
) -> Result:
    """Searches for a faster version of the module in the task file. `best` is None if no candidate was correct."""
    endpoint = checked(
        EndpointSettings,
        model=model,
        base_url=base_url,
        temperature=temperature,
        max_tokens=max_tokens,
        reasoning_effort=reasoning_effort,
        context=context,
        extra_body=extra_body,
    )
    run = optimizing.optimize(
        Path(task),
        checked(JudgeSettings, precision=precision, mode=mode, baseline=baseline, timeout=timeout),
        checked(Target, device=device, unconfined=unconfined),
        checked(Author, endpoint=endpoint, replies=replies),
        checked(Budget, attempts=attempts, max_cost=max_cost, max_minutes=max_minutes),
        Path(run_dir) if run_dir else None,
        _Logged(),
    )
    return result_of(run)


def check(
    task: str | PathLike[str],
    candidate: str | PathLike[str],
    *,
    device: str = "auto",
    precision: Precision = "strict",
    mode: Mode = "eval",
    baseline: Baseline = "both",
    timeout: float | None = None,
    unconfined: bool = False,
) -> Verdict:
    """Builds, checks and times the `ModelNew` in the candidate file. A refusal is a verdict, not an exception."""
    settings = checked(JudgeSettings, precision=precision, mode=mode, baseline=baseline, timeout=timeout)
    target = checked(Target, device=device, unconfined=unconfined)
    return checking.check(Path(task), [Path(candidate)], settings, target, _Logged())[0]


class _Logged(Observer):
    def __init__(self) -> None:
        self._told: set[str] = set()

    def started(self, run: Run) -> None:
        _log.info("Run %s, on %s. Budget: %s.", run.folder, run.machine.name, wording.budget(run.header.budget))

    def note(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            _log.warning(wording.printable(text))

    def judged(self, attempt: Attempt) -> None:
        if verdict := attempt.result:
            _log.info("Attempt %s: %s, %s", attempt.id, verdict.status, wording.printable(wording.gist(verdict)))
            for note in verdict.notes:
                self.note(note)
