"""Where the marks of the speed-up chart go. The template draws them."""

import math
from typing import NamedTuple

from kernelagent.runs.record import Attempt, Run

WIDTH, HEIGHT = 880, 300
LEFT, RIGHT, TOP, BOTTOM = 48, 740, 16, 260
LABEL_HEIGHT = 14


class Point(NamedTuple):
    attempt: Attempt
    x: float
    labelled: bool
    y: float | None
    """None for an attempt without a time."""
    low: float = 0
    high: float = 0


class Line(NamedTuple):
    label: str
    y: float
    label_y: float


class Chart(NamedTuple):
    points: list[Point]
    ticks: list[Line]
    baselines: list[Line]


def chart_of(run: Run) -> Chart:
    """Everything is a speed-up over the faster baseline, as the headline is."""
    levels = _baseline_levels(run)
    timings = [attempt.result.timing for attempt in run.attempts if attempt.result and attempt.result.timing]
    heights = [1.0, *levels.values(), *(timing.speedup for timing in timings)]
    highest = 1.08 * max(height for height in heights if height < 1e9)
    step = _round_step(highest / 5)
    steps = math.ceil(highest / step)

    def y(speedup: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(speedup / (steps * step), 1), 1)

    points = []
    every = math.ceil(len(run.attempts) / 20)
    for index, attempt in enumerate(run.attempts):
        x = round(LEFT + (RIGHT - LEFT) * (index + 0.5) / len(run.attempts), 1)
        timing = attempt.result.timing if attempt.result and attempt.result.status == "ok" else None
        point = Point(attempt, x, index % every == 0, None)
        points.append(point._replace(y=y(timing.speedup), low=y(timing.low), high=y(timing.high)) if timing else point)
    ticks = [Line(f"{count * step:g}x", y(count * step), y(count * step)) for count in range(steps + 1)]
    return Chart(points, ticks, _spread({label: y(level) for label, level in levels.items()}))


def _baseline_levels(run: Run) -> dict[str, float]:
    known = run.preparation
    times = {"eager": known.eager_ms, "torch.compile": known.compile_ms, "TF32 alone": known.tf32_ms}
    faster = min(filter(None, [known.eager_ms, known.compile_ms]), default=None)
    return {label: faster / time for label, time in times.items() if faster and time}


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= least)


def _spread(heights: dict[str, float]) -> list[Line]:
    """Baselines often lie close together; their labels must not."""
    lines: list[Line] = []
    for label, y in sorted(heights.items(), key=lambda item: item[1]):
        lines.append(Line(label, y, max(y, lines[-1].label_y + LABEL_HEIGHT) if lines else y))
    return lines
