"""Where the marks of the speed-up chart go. The template draws them."""

import math
from typing import NamedTuple

from kernelagent.runs import figures
from kernelagent.runs.record import Attempt, Run

WIDTH, HEIGHT = 880, 300
LEFT, RIGHT, TOP, BOTTOM = 48, 700, 16, 260
LABEL_HEIGHT = 14
HEADROOM = 4
"""A floor further above all else than this would flatten the chart, so it is only named."""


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
    style: str | None = "baseline"
    """None for a line that lies above the chart."""


class Chart(NamedTuple):
    points: list[Point]
    ticks: list[Line]
    baselines: list[Line]


def chart_of(run: Run) -> Chart:
    """Everything is a speed-up over the best baseline, as the headline is."""
    levels = _baseline_levels(run)
    timings = [attempt.result.timing for attempt in run.attempts if attempt.result and attempt.result.timing]
    heights = [1.0, *levels.values(), *(timing.speedup for timing in timings)]
    highest, floor = max(height for height in heights if height < 1e9), _level(run, figures.floor_ms(run.preparation))
    floor_fits = floor is not None and floor <= HEADROOM * highest
    highest = 1.08 * max(highest, floor if floor and floor_fits else 0)
    step = round_step(highest / 5)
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
    lines = [Line(label, y(level), y(level)) for label, level in levels.items()]
    if floor and floor_fits:
        lines.append(Line(f"floor, {floor:.3g}x", y(floor), y(floor), "floor"))
    elif floor:
        lines.append(Line(f"\N{UPWARDS ARROW} floor, {floor:.0f}x", TOP, TOP, None))
    return Chart(points, ticks, _spread(lines))


def _baseline_levels(run: Run) -> dict[str, float]:
    return {name: level for name, time in run.preparation.notable_ms.items() if (level := _level(run, time))}


def _level(run: Run, time: float | None) -> float | None:
    best = run.preparation.best_ms
    return best / time if best and time else None


def round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= least)


def _spread(unspread: list[Line]) -> list[Line]:
    """Baselines often lie close together; their labels must not."""
    lines: list[Line] = []
    for line in sorted(unspread, key=lambda line: line.y):
        lines.append(line._replace(label_y=max(line.y, lines[-1].label_y + LABEL_HEIGHT)) if lines else line)
    return lines
