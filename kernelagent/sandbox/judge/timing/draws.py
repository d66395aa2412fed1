"""The inputs of each round, and where they lie in the shared buffer."""

import ctypes
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.protocol import Turn
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.sandbox.judge.qualify.qualified import TaskSize


class Schedule(NamedTuple):
    """What one turn holds."""

    calls: int
    rehearsed: bool

    @property
    def draws(self) -> int:
        return self.calls + self.rehearsed


def schedule(task_size: TaskSize, hardware: Hardware) -> Schedule:
    milliseconds = task_size.eager_ms
    on_gpu = hardware.device.type == "cuda"
    if task_size.tight or milliseconds > (10 if on_gpu else 1):
        return Schedule(calls=1, rehearsed=False)
    return Schedule(calls=9 if on_gpu and milliseconds < 1 else 1, rehearsed=True)


class Draw(NamedTuple):
    """One round's turn, and the inputs of its calls and then of its rehearsal."""

    turn: Turn
    batch: list[Inputs]

    @property
    def counted(self) -> list[Inputs]:
        return self.batch[: len(self.turn.calls)]


class Draws:
    """At one size. No two are alike."""

    def __init__(self, examiner: Examiner, task_size: TaskSize) -> None:
        self.schedule = schedule(task_size, examiner.hardware)
        self._examiner, self._task_size, self._numbers = examiner, task_size, itertools.count()
        self._fixed: Turn | None = None

    def own(self, like: Outputs | None = None) -> Draw:
        """`like` are the outputs to make room for, if they are not the reference's."""
        batch = self.batch("own")
        return Draw(self._turn(batch, like), batch)

    def of(self, variant: str) -> Draw | None:
        """None if it lies outside the reference's domain."""
        batch = self.batch(variant)
        if variant != "own" and any(self._examiner.expect(inputs, sure=False) is None for inputs in batch):
            return None
        return Draw(self._turn(batch), batch)

    def batch(self, variant: str) -> list[Inputs]:
        size, number = self._task_size.size, next(self._numbers)
        seeds = (derive(self._examiner.seed, "round", number, n, *size.values()) for n in range(self.schedule.draws))
        return [self._examiner.reference.sampler.draw(variant, seed, size) for seed in seeds]

    def fill(self, draw: Draw) -> None:
        self._examiner.arena.fill(draw.turn.all_calls, draw.batch)

    @contextmanager
    def at_fixed_addresses(self) -> Iterator[None]:
        """For graphs, which read the addresses that they were captured with."""
        self._fixed = self.own().turn
        yield
        self._fixed = None

    def _turn(self, batch: list[Inputs], like: Outputs | None = None) -> Turn:
        examiner, task_size = self._examiner, self._task_size
        core = ctypes.CDLL(None).sched_getcpu() if examiner.hardware.device.type == "cuda" else None
        if self._fixed:
            return self._fixed.model_copy(update={"core": core})
        if like is None and examiner.qualified.shapes_vary:
            calls = examiner.arena.plan(batch, [examiner.reference.run(inputs) for inputs in batch])
        else:
            calls = examiner.arena.plan(batch, [like or task_size.outputs] * len(batch))
            for call in calls:  # Those of `outputs` have their gaps closed.
                call.strides = {value.name: value.strides or [] for value in task_size.returned}
        rehearsal = calls.pop() if self.schedule.rehearsed else None
        return Turn(calls=calls, timed=True, rehearsal=rehearsal, core=core)
