"""What do the rounds say, and are the worker's times to be believed?"""

import math
import statistics
from typing import Literal, NamedTuple

from kernelagent.sandbox.verdict import Speedup, Timing, Verdict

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
    baseline: Literal["eager", "compile"] = "compile" if compiled is not None and compiled < eager else "eager"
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
    measured, time_ms = timing(rounds), median_ms(rounds, "candidate")
    speedup = Speedup(eager=statistics.median(_ratios(rounds, "eager")))
    message = f"Correct. {time_ms:.4g} ms a call: {speedup.eager:.2f}x the speed of eager ({measured.eager_ms:.4g} ms)"
    if measured.compile_ms is not None:
        speedup.compile = statistics.median(_ratios(rounds, "compile"))
        message += f" and {speedup.compile:.2f}x that of torch.compile ({measured.compile_ms:.4g} ms)"
    message += ". It is slower than PyTorch." if measured.high < 0.99 else "."
    return Verdict(status="ok", message=message, time_ms=time_ms, speedup=speedup, timing=measured)


def _ratios(rounds: list[Round], baseline: str) -> list[float]:
    return [each.milliseconds[baseline] / each.milliseconds["candidate"] for each in rounds]
