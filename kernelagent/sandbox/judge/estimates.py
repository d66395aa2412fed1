"""What do the rounds say, and are the worker's times to be believed?"""

import math
import statistics
from statistics import geometric_mean
from typing import Literal, NamedTuple

from kernelagent.sandbox.judge.sizes import named
from kernelagent.sandbox.profiling.figures import Size
from kernelagent.sandbox.verdict import SizeTiming, Speedup, Timing, Verdict

SLACK_MS = 0.5
"""On top of twice a do-nothing worker's overhead."""


class Round(NamedTuple):
    milliseconds: dict[str, float]
    """Per call, for `candidate` and each baseline."""
    unreported_ms: float
    """The judge's round trip, less what the worker owned up to."""


def median_interval(values: list[float]) -> tuple[float, float, float]:
    """The median with its 95% interval, from order statistics, so that no distribution is assumed."""
    ordered = sorted(values)
    outside = max(0, math.floor((len(ordered) + 1 - 1.96 * math.sqrt(len(ordered))) / 2) - 1)
    return ordered[outside], statistics.median(ordered), ordered[-1 - outside]


def median_ms(rounds: list[Round], name: str) -> float:
    return statistics.median(each.milliseconds[name] for each in rounds)


def timing(rounds: list[Round]) -> Timing:
    eager = median_ms(rounds, "eager")
    compiled = median_ms(rounds, "compile") if "compile" in rounds[0].milliseconds else None
    baseline = _faster(eager, compiled)
    low, speedup, high = median_interval(_ratios(rounds, baseline))
    return Timing(
        baseline=baseline, speedup=speedup, low=low, high=high, eager_ms=eager, compile_ms=compiled, rounds=len(rounds)
    )


def hidden_ms(rounds: list[Round], idle_ms: list[float]) -> float | None:
    """The time that the worker leaves unreported, if it is clearly more than doing nothing takes.

    Noise only ever adds to it, hence a low quantile; of the faster rounds, since those make the median.
    """
    typical = median_ms(rounds, "candidate")
    unreported = sorted(each.unreported_ms for each in rounds if each.milliseconds["candidate"] <= typical)
    excess = unreported[len(unreported) // 4] - statistics.median(idle_ms)
    return excess if excess > statistics.median(idle_ms) + SLACK_MS else None


def verdict(rounds: list[Round]) -> Verdict:
    measured, time_ms, speedup = timing(rounds), median_ms(rounds, "candidate"), _speedup(rounds)
    message = f"Correct. {_times(time_ms, speedup, measured)}." + " It is slower than PyTorch." * measured.is_slower
    return Verdict(status="ok", message=message, time_ms=time_ms, speedup=speedup, timing=measured)


def verdict_over_sizes(races: list[tuple[Size, list[Round]]]) -> Verdict:
    """Geometric means. The headline is over whichever baseline is faster at each size."""
    sizes = [
        SizeTiming(size=size, time_ms=median_ms(rounds, "candidate"), speedup=_speedup(rounds), timing=timing(rounds))
        for size, rounds in races
    ]
    measured, time_ms = _mean_timing([each.timing for each in sizes]), geometric_mean(each.time_ms for each in sizes)
    speedup = Speedup(
        eager=_mean([each.speedup.eager for each in sizes]), compile=_mean([each.speedup.compile for each in sizes])
    )
    message = f"Correct. As a geometric mean over the listed sizes, {_times(time_ms, speedup, measured)}."
    for each in sizes:
        message += f" At {named(each.size)}: {each.time_ms:.4g} ms, {each.timing.speedup:.2f}x "
        message += "eager's speed." if each.timing.baseline == "eager" else "torch.compile's speed."
    if slower := [named(each.size) for each in sizes if each.timing.is_slower]:
        message += f" It is slower than PyTorch at {' and at '.join(slower)}."
    return Verdict(status="ok", message=message, time_ms=time_ms, speedup=speedup, timing=measured, sizes=sizes)


def _mean_timing(timings: list[Timing]) -> Timing:
    eager, compiled = geometric_mean(each.eager_ms for each in timings), _mean([each.compile_ms for each in timings])
    return Timing(
        baseline=_faster(eager, compiled),
        speedup=geometric_mean(each.speedup for each in timings),
        low=geometric_mean(each.low for each in timings),
        high=geometric_mean(each.high for each in timings),
        eager_ms=eager,
        compile_ms=compiled,
        rounds=min(each.rounds for each in timings),
    )


def _mean(values: list[float | None]) -> float | None:
    return None if None in values else geometric_mean(filter(None, values))


def _faster(eager: float, compiled: float | None) -> Literal["eager", "compile"]:
    return "compile" if compiled is not None and compiled < eager else "eager"


def _speedup(rounds: list[Round]) -> Speedup:
    baselines = rounds[0].milliseconds.keys() - {"candidate"}
    return Speedup(**{name: statistics.median(_ratios(rounds, name)) for name in baselines})


def _times(time_ms: float, speedup: Speedup, measured: Timing) -> str:
    told = f"{time_ms:.4g} ms a call: {speedup.eager:.2f}x the speed of eager ({measured.eager_ms:.4g} ms)"
    if measured.compile_ms is not None:
        told += f" and {speedup.compile:.2f}x that of torch.compile ({measured.compile_ms:.4g} ms)"
    return told


def _ratios(rounds: list[Round], baseline: str) -> list[float]:
    return [each.milliseconds[baseline] / each.milliseconds["candidate"] for each in rounds]
