"""A batch's summary as CSV: a row for each task, for each folder, and for all."""

import csv
import io

from kernelagent.runs.batch.result import BatchResult, TaskResult, models_in, score_of
from kernelagent.runs.batch.scores import THRESHOLDS, Score
from kernelagent.runs.figures import MODEL_SETTINGS, model_settings
from kernelagent.runs.wording import printable
from kernelagent.schema.verdict import Speedup

SUMMARY = "summary.csv"
_SPEEDS = ["measured", "geometric_mean", "median", *(f"fast_{p}" for p in THRESHOLDS)]
_PROFILE = ["floor_ms", "share_of_floor", "slowest_operator", "slowest_share"]
_COLUMNS = [
    *["scope", "name", "state", "tasks", "correct", "share_correct", "time_ms", "eager_ms", "compile_ms"],
    *(f"{baseline}_{figure}" for baseline in ("eager", "compile") for figure in _SPEEDS),
    *["attempts", "input_tokens", "output_tokens", "cost_usd", "device", "error"],
    *_PROFILE,
    *["graph_ms", "best_baseline", "best_baseline_ms"],
    *(f"{baseline}_{figure}" for baseline in ("best", "tf32") for figure in _SPEEDS),
    *["model", "answered_by", *MODEL_SETTINGS, "precision", "mode", "dtype", "samples"],
]
SIGNATURE = ",".join(_COLUMNS[:6])


def render_table(result: BatchResult) -> str:
    rows = [_task_row(task) for task in result.tasks]
    rows += [_score_row("folder", folder) for folder in result.summary.folders]
    rows.append(_score_row("overall", result.summary.overall))
    terms = dict(result.settings) | model_settings(result.endpoint) | {"samples": result.limits.samples}
    terms |= {"model": result.endpoint and result.endpoint.model, "answered_by": " ".join(models_in(result.tasks))}
    passes = [f"pass_at_{k}" for k in result.pass_at]
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS + passes, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in (terms | row).items()} for row in rows)
    return text.getvalue()


def _task_row(task: TaskResult) -> dict[str, object]:
    """A task is scored as a set of one, so either mean is its speed-up."""
    baselines = task.best.timing if task.best and task.best.timing else task
    return _score_row("task", score_of(task.task, [task])) | {
        "state": task.state,
        "time_ms": task.best.time_ms if task.best else None,
        "graph_ms": task.best.graph_ms if task.best else None,
        "best_baseline": baselines.best_baseline,
        "best_baseline_ms": baselines.best_ms,
        "eager_ms": baselines.eager_ms,
        "compile_ms": baselines.compile_ms,
        "attempts": len(task.attempts),
        "device": task.device,
        "answered_by": " ".join(task.models),
        "error": task.error,
        **task.model_dump(include=set(_PROFILE)),
    }


def _score_row(scope: str, score: Score) -> dict[str, object]:
    row: dict[str, object] = {"scope": scope, **dict(score), **dict(score.usage)}
    row |= {f"pass_at_{k}": share for k, share in score.pass_at.items()}
    for baseline in Speedup.model_fields:
        if speeds := getattr(score, baseline):
            figures = [speeds.measured, speeds.geometric_mean, speeds.median, *speeds.fast_p.values()]
            row |= {f"{baseline}_{name}": figure for name, figure in zip(_SPEEDS, figures, strict=True)}
    return row


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, str):
        return value
    # A spreadsheet would take these for the start of a formula.
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
