"""The figures for a set of tasks."""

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


class Score(BaseModel):
    name: str
    tasks: int
    """All of them: the refused, the failed and the unfinished too."""
    correct: int
    share_correct: float
    eager: Speeds
    compile: Speeds | None
    """None if no task has this speed-up, as with those below."""
    best: Speeds | None
    tf32: Speeds | None
    usage: Usage


def score(name: str, winners: Sequence[Verdict | None], usage: Usage) -> Score:
    """`winners` has each task's best correct candidate, or None."""
    correct = [verdict.speedup for verdict in winners if verdict]
    speeds = {name: _speeds([getattr(each, name) for each in correct], len(winners)) for name in Speedup.model_fields}
    return Score(
        name=name,
        tasks=len(winners),
        correct=len(correct),
        share_correct=len(correct) / len(winners),
        usage=usage,
        eager=speeds.pop("eager"),
        **{name: each if each.measured else None for name, each in speeds.items()},
    )


def _speeds(speedups: list[float | None], tasks: int) -> Speeds:
    known = [speedup for speedup in speedups if speedup and speedup > 0]
    return Speeds(
        measured=len(known),
        geometric_mean=statistics.geometric_mean(known) if known else None,
        median=statistics.median(known) if known else None,
        fast_p={p: sum(speedup > float(p) for speedup in known) / tasks for p in THRESHOLDS},
    )
