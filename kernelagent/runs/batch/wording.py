"""The sentences and tables of a batch that the terminal and the HTML report share."""

from collections import Counter

from kernelagent.runs import wording
from kernelagent.runs.batch.record import Manifest
from kernelagent.runs.batch.result import Summary, TaskResult
from kernelagent.runs.batch.scores import THRESHOLDS, Score, Speeds
from kernelagent.runs.exchange import Usage
from kernelagent.runs.figures import floor_share, share
from kernelagent.tasks.discovery import split_sample

STOPS = {
    "done": "Every task has had its turn.",
    "cost": "The batch's cost budget is spent.",
    "minutes": "The batch's time budget is spent.",
    "waiting": "The batch waits for replies.",
    None: "The batch is under way, or was cut short.",
}
_OVER = {
    "best": "PyTorch's best",
    "tf32": "PyTorch's best with TF32 allowed",
    "eager": "eager PyTorch",
    "compile": "torch.compile",
}
METHOD = (
    "The share correct and fast_p (correct, with a speed-up above p) are of all tasks, so one that was refused, failed "
    "or is unfinished without a correct candidate counts against them. The geometric mean and the median leave those "
    "out: they are of the tasks under Timed, the slower than PyTorch included."
)


def limits(manifest: Manifest) -> str:
    limits = manifest.limits
    cost = f"${limits.max_cost:g}" if limits.max_cost else "no cost limit"
    time = f"{limits.max_minutes:g} minutes" if limits.max_minutes else "no time limit"
    attempts, _, others = wording.budget(limits.per_task).partition(", ")
    each = "each task" if limits.samples == 1 else f"{limits.samples} samples of each task, each with"
    if manifest.shares_replies:
        return f"{each} {others}; in total {attempts}, {cost}, {time}"
    return f"{each} {attempts}, {others}; in total {cost}, {time}"


def state(task: TaskResult) -> str:
    return task.state.replace("_", " ")


def states(tasks: list[TaskResult]) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in Counter(map(state, tasks)).most_common())
    noun = "sample" if any(split_sample(task.task)[1] for task in tasks) else "task"
    return f"{len(tasks)} {noun}{'s' * (len(tasks) != 1)}: {counts}"


def devices(tasks: list[TaskResult]) -> str:
    return ", ".join(dict.fromkeys(task.device for task in tasks if task.device))


def task_rows(tasks: list[TaskResult], *, dry_run: bool) -> list[list[str]]:
    """With a heading. The state is the second column."""
    heading, rows = ["Task", "State", "Eager", "Best baseline"], [_task_row(task) for task in tasks]
    if dry_run:
        profiled = [[*row[:4], *_profile(task)] for row, task in zip(rows, tasks, strict=True)]
        return [[*heading, "Floor", "Slowest operator"], *profiled]
    return [[*heading, "Ours", "Speed-up", "With TF32", "Over eager", "Of floor", "Attempts", "Tokens", "Cost"], *rows]


def _profile(task: TaskResult) -> list[str]:
    slowest = f"{task.slowest_operator} ({share(task.slowest_share)})" if task.slowest_operator else "-"
    return [wording.milliseconds(task.floor_ms), slowest]


def _task_row(task: TaskResult) -> list[str]:
    best = task.best
    # The baselines as they were timed beside the winner, so that the row's figures agree.
    baselines = best.timing if best and best.timing else task
    times = [baselines.eager_ms, baselines.best_ms, best.fastest_ms if best else None]
    speedups = [best.timing.speedup, best.speedup.tf32, best.speedup.eager] if best and best.timing else [None] * 3
    figures = [*map(wording.milliseconds, times), *map(_times, speedups), floor_share(task.share_of_floor)]
    return [task.task, state(task), *figures, str(len(task.attempts)), *_spent(task.usage)]


def score_tables(summary: Summary) -> dict[str, list[list[str]]]:
    """By title, each with a heading."""
    scores = [*summary.folders, summary.overall] if len(summary.folders) > 1 else [summary.overall]
    totals = [[s.name, str(s.tasks), f"{s.correct} ({s.share_correct:.0%})", *_spent(s.usage)] for s in scores]
    tables = {"Correct": [["Folder", "Tasks", "Correct", "Tokens", "Cost"], *totals]}
    heading = ["Folder", "Timed", "Geometric mean", "Median", *(f"fast_{p}" for p in THRESHOLDS)]
    for name, title in _OVER.items():
        if getattr(summary.overall, name):
            tables[f"Speed-up over {title}"] = [heading, *(_speed_row(s, getattr(s, name)) for s in scores)]
    if len(summary.overall.pass_at) > 1:
        tables["With k samples of each task, over PyTorch's best"] = _sample_rows(summary.overall)
    return tables


def _sample_rows(score: Score) -> list[list[str]]:
    """For the powers of two, and for all samples."""
    rows = [["k", "pass@k", *(f"fast_{p}" for p in THRESHOLDS)]]
    for k, passing in score.pass_at.items():
        if k.bit_count() == 1 or k == len(score.pass_at):
            rows.append([str(k), *(f"{part:.0%}" for part in (passing, *score.headline.fast_p_at[k].values()))])
    return rows


def _speed_row(score: Score, speeds: Speeds | None) -> list[str]:
    if not speeds:
        return [score.name, "0", *["-"] * (2 + len(THRESHOLDS))]
    shares = [f"{part:.0%}" for part in speeds.fast_p.values()]
    return [score.name, str(speeds.measured), _times(speeds.geometric_mean), _times(speeds.median), *shares]


def _times(speedup: float | None) -> str:
    return f"{speedup:.2f}x" if speedup else "-"


def _spent(usage: Usage) -> list[str]:
    tokens = f"{'~' * usage.estimated}{usage.input_tokens + usage.output_tokens:,}"
    return [tokens, "-" if usage.cost_usd is None else f"${usage.cost_usd:.4f}"]
