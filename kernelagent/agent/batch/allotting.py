"""Divides one budget of replies among the tasks of a workload, by what each has left to gain."""

import math
from collections import Counter
from collections.abc import Callable

from kernelagent.runs.batch.record import Batch, Entry
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.figures import floor_ms
from kernelagent.runs.record import Run
from kernelagent.runs.store import read_run
from kernelagent.schema.floor import share_of_floor

ROUNDS = 3
"""Each gives out an equal part of the budget, so that the later ones can follow the verdicts."""
LEAST_ROOM = 0.02
"""The share of a task's time that counts as above its floor in any case, since a floor is an estimate."""


def next_allotment(batch: Batch, total: int, can_go_on: Callable[[Entry, Run | None], bool]) -> list[Entry]:
    """The entries with the next round's replies added, once the last round is over. It reads only what is stored."""
    entries, tasks = batch.manifest.tasks, batch_result(batch).tasks
    attempts: Counter[int] = Counter()
    gains: dict[int, float] = {}
    in_vain: Counter[int] = Counter()
    for entry, task in zip(entries, tasks, strict=True):
        run = read_run(task.run) if task.run else None
        # A task that failed keeps its replies for its next try. Any other gives back those that it did not use.
        attempts[entry.number] = entry.attempts if task.state == "failed" else len(run.answered) if run else 0
        if not task.error and can_go_on(entry, run):
            gains[entry.number] = (entry.time_ms or 0) * (left_to_gain(run) if run else 1)
            in_vain[entry.number] = _replies_in_vain(run) if run else 0
    for _ in range(min(math.ceil(total / ROUNDS), total - attempts.total()) if gains else 0):
        chosen = max(gains, key=lambda number: gains[number] / (1 + in_vain[number]))
        attempts[chosen] += 1
        in_vain[chosen] += 1  # The next one is worth less, as this one may already bring the gain.
    return [entry.model_copy(update={"attempts": attempts[entry.number]}) for entry in entries]


def left_to_gain(run: Run) -> float:
    """As a share of the best baseline's time. A candidate that is slower than that would not be used."""
    preparation, best = run.preparation, run.best.result if run.best else None
    if best and best.timing and best.timing.speedup > 1:
        return max(LEAST_ROOM, 1 - (share_of_floor(preparation, best) or 0)) / best.timing.speedup
    return max(LEAST_ROOM, 1 - (floor_ms(preparation) or 0) / (preparation.best_ms or math.inf))


def _replies_in_vain(run: Run) -> int:
    """Those asked for after the best candidate's round."""
    return sum(not run.best or attempt.round > run.untuned(run.best).round for attempt in run.answered)
