"""Shares one evaluator among more tasks than it can keep prepared.

A task keeps its judge while it waits for the LLM, since preparing it again takes the device for seconds. But if every
judge belonged to a waiting task, the batch would be bound by waiting. So a judge is taken from a waiting task exactly
when the device would otherwise have nothing to do.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kernelagent.errors import MachineError
from kernelagent.sandbox.evaluator import Evaluator, Stage
from kernelagent.schema.task import Task

GRACE_SECONDS = 1.0
"""A task that has been away for less is only storing a verdict or reading a stored reply."""


@dataclass(eq=False)
class Turn:
    task: Task
    digest: str
    """Equal tasks in different folders are one task to the evaluator."""
    wants_device: bool = True


class Turns:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.may_evict = True
        self._changed = threading.Condition()
        self._waiting: list[Turn] = []
        self._working: list[Turn] = []
        self._prepared: dict[str, tuple[Task, float]] = {}
        """Each with the time at which it last had a turn."""
        self._users: Counter[str] = Counter()
        self._closed = False

    def join(self, task: Task) -> None:
        with self._changed:
            self._users[task.digest] += 1

    def leave(self, task: Task) -> None:
        with self._changed:
            self._users -= Counter([task.digest])
            self._release_if_unused(task.digest)

    @contextmanager
    def turn(self, task: Task) -> Iterator[Turn]:
        """Waits until the task may be prepared and worked on."""
        turn = Turn(task, task.digest)
        self._wait_for(turn)
        try:
            yield turn
        finally:
            with self._changed:
                self._working.remove(turn)
                self._prepared[turn.digest] = (task, time.monotonic())
                self._changed.notify_all()
                self._release_if_unused(turn.digest)

    def reached(self, turn: Turn, stage: Stage) -> None:
        with self._changed:
            turn.wants_device = stage != "building"
            self._changed.notify_all()

    def close(self) -> None:
        """Those who wait raise `MachineError`. It takes no lock, so that an interrupt never waits for a release."""
        self._closed = True

    def _wait_for(self, turn: Turn) -> None:
        with self._changed:
            self._waiting.append(turn)
            try:
                while not self._closed and self._next() is not turn:
                    self._changed.wait(GRACE_SECONDS / 4)
                if self._closed:
                    raise MachineError("The batch is ending.")
                if turn.digest not in self._prepared and self._is_full() and (victim := self._victim()):
                    self._release(victim)
                self._prepared[turn.digest] = (turn.task, time.monotonic())
                self._working.append(turn)
            finally:
                self._waiting.remove(turn)
                self._changed.notify_all()

    def _next(self) -> Turn | None:
        """Prepared tasks go first, as they cost the least; otherwise, whoever came first."""
        if len(self._working) >= self.evaluator.slots:
            return None
        if ready := next((turn for turn in self._waiting if turn.digest in self._prepared), None):
            return ready
        if not self._is_full():
            return self._waiting[0]
        is_device_idle = sum(turn.wants_device for turn in self._working) < max(1, self.evaluator.devices)
        return self._waiting[0] if self.may_evict and is_device_idle and self._victim() else None

    def _is_full(self) -> bool:
        return len(self._prepared) >= self.evaluator.capacity

    def _victim(self) -> str | None:
        """The task that began to wait last, because its reply is the furthest off."""
        busy, latest = {turn.digest for turn in self._working}, time.monotonic() - GRACE_SECONDS
        idle = {digest: since for digest, (_, since) in self._prepared.items() if digest not in busy and since < latest}
        return max(idle, key=idle.__getitem__, default=None)

    def _release_if_unused(self, digest: str) -> None:
        """A search that ends in an error may leave calls under way. The last of them frees the judge."""
        in_use = digest in self._users or any(turn.digest == digest for turn in self._working)
        if digest in self._prepared and not (in_use or self._closed):
            self._release(digest)

    def _release(self, digest: str) -> None:
        task, _ = self._prepared.pop(digest)
        self._changed.notify_all()
        self.evaluator.release(task)
