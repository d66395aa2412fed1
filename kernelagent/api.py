"""The Python API. Each keyword is the command line's option of the same name.

Nothing is printed: progress goes to the logger `kernelagent`, and failures are raised as `KernelAgentError`.
"""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, TypedDict, Unpack, overload

from pydantic import JsonValue

from kernelagent.agent import check as checking
from kernelagent.agent import dry_run as dry
from kernelagent.agent import optimize as optimizing
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import read_options
from kernelagent.errors import KernelAgentError
from kernelagent.models.acceleration import accelerate as accelerating
from kernelagent.runs import wording
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import BatchResult, batch_result
from kernelagent.runs.batch.workload import Accelerated
from kernelagent.runs.record import Attempt, Run
from kernelagent.runs.result import Result, result_of
from kernelagent.sandbox import languages
from kernelagent.schema.baselines import Level
from kernelagent.schema.settings import Dtype, Mode, Precision
from kernelagent.schema.verdict import Verdict

__all__ = ["KernelAgentError", "Result", "Verdict", "accelerate", "check", "optimize"]

File = str | PathLike[str]

_OF_ONE_TASK = {"start_from", "weights", "weights_prefix", "inputs", "mode", "backward", "dtype", "samples"}
_log = logging.getLogger("kernelagent")


class CheckOptions(TypedDict, total=False):
    device: str
    precision: Precision
    mode: Mode
    backward: bool
    dtype: Dtype | None
    baseline: Level
    frozen_weights: bool
    timeout: float | None
    weights: File | None
    weights_prefix: str
    inputs: File | None
    unconfined: bool


class RunOptions(CheckOptions, total=False):
    model: str | None
    base_url: str | None
    temperature: float | None
    max_tokens: int | None
    reasoning_effort: str | None
    context: int | None
    extra_body: dict[str, JsonValue] | None
    offline: bool
    replies: File | None
    hint: str | Sequence[str]
    start_from: File | Sequence[File]
    templates: File | None
    language: languages.Choice | None
    attempts: int | None
    variants: int | None
    max_cost: float | None
    max_minutes: float | None
    run_dir: File | None


class OptimizeOptions(RunOptions, total=False):
    samples: int | None


@overload
def optimize(task: File, *, dry_run: Literal[False] = False, **options: Unpack[RunOptions]) -> Result: ...
@overload
def optimize(task: File, *, samples: int, **options: Unpack[RunOptions]) -> BatchResult: ...
@overload
def optimize(task: File, *, dry_run: Literal[True], **options: Unpack[OptimizeOptions]) -> dry.DryRun: ...
@overload
def optimize(task: File, *, dry_run: bool, **options: Unpack[OptimizeOptions]) -> Result | BatchResult | dry.DryRun: ...
def optimize(
    task: File, *, dry_run: bool = False, **options: Unpack[OptimizeOptions]
) -> Result | BatchResult | dry.DryRun:
    """Searches for a faster version of the module in the task file. `best` is None if no candidate was correct.

    The keywords are the options of `kernelagent optimize`, such as `model`, `attempts` and `max_cost`.
    With `offline`, `stop` is "waiting". With `dry_run`, `run` is None, and the result has `requests` and `preparation`.
    With `samples`, the result is a batch's, with `pass_at`.
    """
    _require_known(options, OptimizeOptions.__optional_keys__)
    given = _with_lists(options)
    if dry_run:
        return dry.dry_run(Path(task), read_options("best", **given | {"samples": None}), _Logged())
    if given.get("samples") is not None:
        return batch_result(optimizing.optimize_samples(Path(task), read_options("best", **given), _Logged()))
    return result_of(optimizing.optimize(Path(task), read_options("best", **given), _Logged()))


def accelerate(
    workload: File,
    output: File | None = None,
    *,
    dry_run: bool = False,
    force: bool = False,
    **options: Unpack[OptimizeOptions],
) -> Accelerated:
    """Writes one export for the model in the workload file, which defines `get_model()` and `run(model)`.

    The keywords are the options of `kernelagent accelerate`. `export` is None if no kernel helps.
    """
    _require_known(options, OptimizeOptions.__optional_keys__ - _OF_ONE_TASK)
    terms = read_options("best", **_with_lists(options), dry_run=dry_run)
    return accelerating.accelerate(Path(workload), Path(output) if output else None, terms, _Logged(), force=force)


def check(task: File, candidate: File, **options: Unpack[CheckOptions]) -> Verdict:
    """Builds, checks and times the `ModelNew` in the candidate file. A refusal is a verdict, not an exception.

    The keywords are the options of `kernelagent check`, such as `device`, `precision` and `baseline`.
    """
    _require_known(options, CheckOptions.__optional_keys__)
    return checking.check(Path(task), [Path(candidate)], read_options("both", **options), _Logged())[0]


def _with_lists(options: Mapping[str, object]) -> dict[str, object]:
    return {
        name: [value] if name in ("hint", "start_from") and value and isinstance(value, str | PathLike) else value
        for name, value in options.items()
    }


def _require_known(options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"Unexpected keyword argument {unknown[0]!r}. The options are {', '.join(sorted(known))}.")


class _Logged(Observer):
    def __init__(self) -> None:
        self._told: set[str] = set()

    def started(self, stored: Run | Batch, tasks: int = 1) -> None:
        if isinstance(stored, Batch):
            _log.info("Batch %s, of %d searches.", stored.folder, tasks)
        else:
            _log.info(
                "Run %s, on %s. Budget: %s.", stored.folder, stored.machine.name, wording.budget(stored.header.budget)
            )

    def note(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            _log.warning(wording.printable(text))

    def judged(self, attempt: Attempt, task: str = "") -> None:
        if verdict := attempt.result:
            _log.info("Attempt %s: %s, %s", attempt.id, verdict.status, wording.printable(wording.gist(verdict)))
            for note in verdict.notes:
                self.note(note)
