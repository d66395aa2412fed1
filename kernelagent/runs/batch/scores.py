"""The figures for a set of tasks."""

import math
import statistics
from collections.abc import Sequence

from pydantic import BaseModel

from kernelagent.runs.exchange import Usage
from kernelagent.schema.verdict import Speedup, Verdict

THRESHOLDS = ("0", "0.5", "0.8", "1", "1.5", "2")
"""The values of p that KernelBench reports."""


class Speeds(BaseModel):
    """The speed-ups over one baseline."""

    measured: int
    """The tasks with a correct candidate that was timed against this baseline. The two means are over these."""
    geometric_mean: float | None
    median: float | None
    fast_p: dict[str, float]
    """For each p, the share of all tasks that are correct with a speed-up above p."""
    fast_p_at: dict[int, dict[str, float]]
    """By k and p: the chance of that for any of a task's k samples."""


class Score(BaseModel):
    name: str
    tasks: int
    """All of them: the refused, the failed and the unfinished too. Each sample counts."""
    correct: int
    share_correct: float
    pass_at: dict[int, float]
    """By k: the unbiased estimate of the chance that any of a task's k samples is correct."""
    eager: Speeds
    compile: Speeds | None
    """None if no task has this speed-up, as with those below."""
    best: Speeds | None
    tf32: Speeds | None
    usage: Usage

    @property
    def headline(self) -> Speeds:
        return self.best or self.eager


def score(name: str, tasks: Sequence[Sequence[Verdict | None]], usage: Usage) -> Score:
    """For each sample of each task, `tasks` has the best correct candidate, or None."""
    passed = [[verdict is not None for verdict in samples] for samples in tasks]
    count, correct = sum(map(len, passed)), sum(map(sum, passed))
    speeds = {name: _speeds(tasks, name) for name in Speedup.model_fields}
    return Score(
        name=name,
        tasks=count,
        correct=correct,
        share_correct=correct / count,
        pass_at=pass_at(passed),
        usage=usage,
        eager=speeds.pop("eager"),
        **{name: each if each.measured else None for name, each in speeds.items()},
    )


def pass_at(tasks: Sequence[Sequence[bool]]) -> dict[int, float]:
    """By k, the share of a task's subsets of k samples in which one passed, as the mean over the tasks."""
    return {
        k: statistics.fmean(1 - math.comb(each.count(False), k) / math.comb(len(each), k) for each in tasks)
        for k in range(1, min(map(len, tasks)) + 1)
    }


def _speeds(tasks: Sequence[Sequence[Verdict | None]], baseline: str) -> Speeds:
    speedups = [[(each and getattr(each.speedup, baseline)) or 0 for each in samples] for samples in tasks]
    known = [speedup for samples in speedups for speedup in samples if speedup > 0]
    fast = {p: pass_at([[each > float(p) for each in samples] for samples in speedups]) for p in THRESHOLDS}
    return Speeds(
        measured=len(known),
        geometric_mean=statistics.geometric_mean(known) if known else None,
        median=statistics.median(known) if known else None,
        fast_p={p: sum(speedup > float(p) for speedup in known) / sum(map(len, tasks)) for p in THRESHOLDS},
        fast_p_at={k: {p: fast[p][k] for p in THRESHOLDS} for k in fast["0"]},
    )
