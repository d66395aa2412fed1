"""What a batch had gained after each reply, against the replies and their cost. The template draws it."""

import math
from collections.abc import Iterable
from statistics import geometric_mean
from typing import NamedTuple

from kernelagent.runs.exchange import Usage
from kernelagent.runs.record import Run, best_of, total_usage
from kernelagent.runs.report.chart import round_step

WIDTH, HEIGHT = 560, 290
LEFT, RIGHT, TOP, BOTTOM = 48, 530, 12, 244


class Standing(NamedTuple):
    speedup: float
    usage: Usage


class Mark(NamedTuple):
    label: str
    x: float
    y: float


class Curve(NamedTuple):
    title: str
    marks: list[Mark]
    x_ticks: list[tuple[str, float]]
    y_ticks: list[tuple[str, float]]


def curves_of(runs: Iterable[Run]) -> list[Curve]:
    """Tokens stand in for the cost where no price is known."""
    steps = standings(runs)
    if len(steps) < 2:
        return []
    speedups = [step.speedup for step in steps]
    axes: list[tuple[str, str, list[float]]] = [("Replies for each task", "{:g}", [*range(len(steps))])]
    if steps[-1].usage.cost_usd:
        axes.append(("Cost in all", "${:.4g}", [step.usage.cost_usd or 0 for step in steps]))
    else:
        axes.append(
            ("Tokens in all", "{:,.0f}", [step.usage.input_tokens + step.usage.output_tokens for step in steps])
        )
    return [_curve(title, form, spent, speedups) for title, form, spent in axes if spent[-1]]


def standings(runs: Iterable[Run]) -> list[Standing]:
    """Of all runs together, after no reply, one reply each, and so on. A run with fewer stays where it ended."""
    histories = [_history(run) for run in runs]
    counts = range(max(map(len, histories), default=0))
    rows = ([history[min(count, len(history) - 1)] for history in histories] for count in counts)
    return [Standing(geometric_mean(e.speedup for e in row), total_usage(e.usage for e in row)) for row in rows]


def _history(run: Run) -> list[Standing]:
    """What was tuned after a reply is counted to that reply."""
    history = []
    for end in [*(place for place, attempt in enumerate(run.attempts) if attempt.reply), len(run.attempts)]:
        best = best_of(run.attempts[:end])
        speedup = best.result.timing.speedup if best and best.result and best.result.timing else 1
        usage = total_usage(attempt.reply.usage for attempt in run.attempts[:end] if attempt.reply)
        history.append(Standing(max(1, speedup), usage))
    return history


def _curve(title: str, form: str, spent: list[float], speedups: list[float]) -> Curve:
    step = round_step(spent[-1] / 6)
    xs = _ticks(0, spent[-1], math.ceil(step) if isinstance(spent[-1], int) else step)
    ys = _ticks(1, highest := max(1.05, *speedups), round_step((highest - 1) / 5))

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / xs[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    marks = [Mark(f"{form.format(a)}: {b:.2f}x", x(a), y(b)) for a, b in zip(spent, speedups, strict=True)]
    return Curve(title, marks, [(form.format(each), x(each)) for each in xs], [(f"{each:g}x", y(each)) for each in ys])


def _ticks(low: float, high: float, step: float) -> list[float]:
    return [low + count * step for count in range(math.ceil(round((high - low) / step, 6)) + 1)]
