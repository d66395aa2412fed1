"""Several evaluators as one. A task stays on one of them, so that its times can be compared."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar, Unpack

from kernelagent.errors import MachineError
from kernelagent.sandbox.evaluator import Evaluator, OnStage, Options
from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.profile import Trace
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict

T = TypeVar("T")


class MemberLost(MachineError):
    """Raised by a member that is gone for good, and whose work another can do."""


class Pool:
    def __init__(self, members: Sequence[Evaluator]) -> None:
        self._members, self._alive = list(members), list(members)
        self._pins: dict[str, Evaluator] = {}
        self._prepared_on: dict[str, Machine] = {}
        """Where each task's first times were taken. It outlasts the loss of that member."""
        self._last_loss = ""
        self._lock = threading.Lock()

    @property
    def machine(self) -> Machine:
        return self._members[0].machine

    @property
    def devices(self) -> int:
        return sum(member.devices for member in self._alive)

    @property
    def capacity(self) -> int:
        """Never 0, so that a caller goes on to the call that tells it that no member is left."""
        return max(1, sum(member.capacity for member in self._alive))

    @property
    def slots(self) -> int:
        return max(1, sum(member.slots for member in self._alive))

    def prepare(self, task: Task) -> Preparation:
        def work(member: Evaluator) -> Preparation:
            preparation = member.prepare(task)
            self._prepared_on.setdefault(task.digest, member.machine)
            return preparation

        return self._on_its_member(task, work)

    def autotune(self, task: Task, *, wait: bool = True) -> Preparation:
        return self._on_its_member(task, lambda member: member.autotune(task, wait=wait))

    def machine_for(self, task: Task) -> Machine:
        return self._pin(task).machine

    def evaluate(
        self, task: Task, source: str, seed: int, *, on_stage: OnStage | None = None, **options: Unpack[Options]
    ) -> Verdict:
        def work(member: Evaluator) -> Verdict:
            verdict = member.evaluate(task, source, seed, on_stage=on_stage, **options)
            if not (first := self._prepared_on.setdefault(task.digest, member.machine)).is_like(member.machine):
                verdict.notes.append(_moved_note(first, member.machine))
            return verdict

        return self._on_its_member(task, work)

    def trace(self, task: Task, source: str | None = None) -> Trace:
        return self._on_its_member(task, lambda member: member.trace(task, source))

    def release(self, task: Task) -> None:
        with self._lock:
            member = self._pins.pop(task.digest, None)
            self._prepared_on.pop(task.digest, None)
        if member:
            with suppress(MemberLost):  # Then it holds nothing, and the next call to it finds out.
                member.release(task)

    def close(self) -> None:
        with ExitStack() as stack:
            for member in self._members:
                stack.callback(member.close)

    def _on_its_member(self, task: Task, work: Callable[[Evaluator], T]) -> T:
        while True:
            member = self._pin(task)
            try:
                return work(member)
            except MemberLost as loss:
                with self._lock:
                    self._alive = [other for other in self._alive if other is not member]
                    self._last_loss = str(loss)

    def _pin(self, task: Task) -> Evaluator:
        digest = task.digest
        with self._lock:
            if self._pins.get(digest) not in self._alive:
                self._pins[digest] = self._least_loaded(like=self._prepared_on.get(digest))
            return self._pins[digest]

    def _least_loaded(self, like: Machine | None) -> Evaluator:
        if not self._alive:
            raise MachineError(f"No device is left. {self._last_loss} Resume once one is back.")
        equals = [member for member in self._alive if like and member.machine.is_like(like)]
        tasks = Counter(self._pins.values())
        return min(equals or self._alive, key=lambda member: tasks[member] / member.capacity)


def _moved_note(first: Machine, now: Machine) -> str:
    changes = ", ".join(
        f"{field} {new} instead of {old}" for (field, old), (_, new) in zip(first, now, strict=True) if old != new
    )
    return (
        f"The task's device was lost and no equal one was left, so this was measured on another ({changes}). "
        "Its baselines were timed there too, but its times cannot be compared with the task's earlier ones."
    )
