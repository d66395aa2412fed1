"""What do the rounds say, and are the worker's times to be believed?"""

import math
import statistics
from collections import Counter
from statistics import geometric_mean
from typing import NamedTuple

from kernelagent.schema.baselines import PLAIN, fastest
from kernelagent.schema.profile import Size
from kernelagent.schema.verdict import Match, Ratio, SizeTiming, Speedup, Timing, Verdict

CANDIDATE, RIVAL = "candidate", "rival"
SLACK_MS = 0.5
"""On top of twice a do-nothing worker's overhead."""


class Round(NamedTuple):
    milliseconds: dict[str, float]
    """Per call, for the candidate, each baseline and any rival."""
    unreported_ms: float
    """The judge's round trip, less what the worker owned up to."""


def median_interval(values: list[float]) -> tuple[float, float, float]:
    """The median with its 95% interval, from order statistics, so that no distribution is assumed."""
    ordered = sorted(values)
    outside = max(0, math.floor((len(ordered) + 1 - 1.96 * math.sqrt(len(ordered))) / 2) - 1)
    return ordered[outside], statistics.median(ordered), ordered[-1 - outside]


def median_ms(rounds: list[Round], name: str) -> float:
    return statistics.median(each.milliseconds[name] for each in rounds)


def own_interval(rounds: list[Round]) -> tuple[float, float, float]:
    return median_interval([each.milliseconds[CANDIDATE] for each in rounds])


def ratio(rounds: list[Round], name: str, factor: float = 1) -> Ratio:
    """The candidate's speed-up over another contender: the median of the paired ratios, times `factor`."""
    low, speedup, high = median_interval(
        [factor * each.milliseconds[name] / each.milliseconds[CANDIDATE] for each in rounds]
    )
    return Ratio(speedup=speedup, low=low, high=high)


def width(rounds: list[Round]) -> float:
    """Of the interval that matters, relative to its speed-up: that over the rival, or else over the best baseline."""
    times = _medians(rounds)
    measured = ratio(rounds, RIVAL if RIVAL in times else fastest(_of_baselines(times)) or CANDIDATE)
    return (measured.high - measured.low) / measured.speedup


def hidden_ms(rounds: list[Round], idle_ms: list[float]) -> float | None:
    """The time that the worker leaves unreported, if it is clearly more than doing nothing takes.

    Noise only ever adds to it, hence a low quantile; of the faster rounds, since those make the median.
    """
    typical = median_ms(rounds, CANDIDATE)
    unreported = sorted(each.unreported_ms for each in rounds if each.milliseconds[CANDIDATE] <= typical)
    excess = unreported[len(unreported) // 4] - statistics.median(idle_ms)
    return excess if excess > statistics.median(idle_ms) + SLACK_MS else None


class Measured(NamedTuple):
    """At one size."""

    timing: SizeTiming
    over_rival: Ratio | None


def measured(size: Size, calls: list[Round], later: list[Round], *, replayed: bool, has_tf32: bool) -> Measured:
    """From rounds of plain `calls`, and any `later` ones with the other contenders, in which it may be `replayed`."""
    time_ms, graph_ms = median_ms(calls, CANDIDATE), median_ms(later, CANDIDATE) if replayed else None
    ratios: dict[str, Ratio] = {}
    for rounds, is_replay in ((calls, False), (later, replayed)):
        # The candidate gets the better of a call and a replay.
        factor = max(1, graph_ms / time_ms if is_replay else time_ms / graph_ms) if graph_ms else 1
        ratios |= {name: ratio(rounds, name, factor) for name in _medians(rounds) if name != CANDIDATE}
    speedups = _of_baselines({name: each.speedup for name, each in ratios.items()})
    best, times = fastest(speedups) or "eager", _of_baselines(_medians(later) | _medians(calls))
    plain = {name: ratio(calls, name).speedup for name in PLAIN if name in calls[0].milliseconds}
    timing = SizeTiming(
        size=size,
        time_ms=time_ms,
        graph_ms=graph_ms,
        speedup=Speedup(**plain, best=speedups[best], tf32=min(speedups.values()) if has_tf32 else None),
        timing=Timing(**dict(ratios[best]), baseline=best, baselines_ms=times, rounds=len(later or calls)),
    )
    return Measured(timing, ratios.get(RIVAL))


def verdict(sizes: list[Measured]) -> Verdict:
    """Geometric means. The headline is over whichever baseline is the best at each size."""
    each = [size.timing for size in sizes]
    timings, over_rival = [one.timing for one in each], [size.over_rival for size in sizes if size.over_rival]
    return Verdict(
        status="ok",
        message="",
        time_ms=mean([one.time_ms for one in each]),
        graph_ms=mean([one.graph_ms for one in each]),
        speedup=Speedup(**{name: mean([getattr(one.speedup, name) for one in each]) for name in Speedup.model_fields}),
        timing=Timing(
            **dict(_mean_ratio([*timings])),
            baseline=Counter(one.baseline for one in timings).most_common(1)[0][0],
            baselines_ms=mean_times([one.baselines_ms for one in timings]),
            rounds=min(one.rounds for one in timings),
            signed=any(one.signed for one in timings),
            restrided=any(one.restrided for one in timings),
        ),
        sizes=[one for one in each if one.size],
        matches=[Match(**dict(_mean_ratio(over_rival)))] if len(over_rival) == len(sizes) else [],
    )


def mean(values: list[float | None]) -> float | None:
    """Geometric; None if one is missing."""
    known = [value for value in values if value is not None]
    return None if len(known) < len(values) else known[0] if len(known) == 1 else geometric_mean(known)


def mean_times(tables: list[dict[str, float]]) -> dict[str, float]:
    """Of the baselines that were timed at every size."""
    return {name: time for name in tables[0] if (time := mean([table.get(name) for table in tables]))}


def _mean_ratio(ratios: list[Ratio]) -> Ratio:
    return Ratio.model_validate({name: mean([getattr(each, name) for each in ratios]) for name in Ratio.model_fields})


def _medians(rounds: list[Round]) -> dict[str, float]:
    """Of those that lasted to the end."""
    return {name: median_ms(rounds, name) for name in rounds[-1].milliseconds} if rounds else {}


def _of_baselines(figures: dict[str, float]) -> dict[str, float]:
    return {name: figure for name, figure in figures.items() if name not in (CANDIDATE, RIVAL)}
