"""One task's share of a batch's evaluator. To the search it is an evaluator like any other."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, Self, TypeVar

from kernelagent.agent.batch.turns import Turn, Turns
from kernelagent.agent.search.judging import judged_at_once
from kernelagent.agent.search.threads import thread_pool
from kernelagent.errors import KernelAgentError, MachineError
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.profile import Trace
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict

Outcome = TypeVar("Outcome")


class Moved(MachineError):
    """The task was prepared again, on a device whose times can't be compared with its earlier ones."""


class Share:
    devices = capacity = 1

    def __init__(
        self, turns: Turns, task: Task, *, pinned: bool = False, before_preparing: Callable[[], None] = lambda: None
    ) -> None:
        """If `pinned`, a call raises `Moved` rather than give figures from another machine than `prepare`'s.

        `before_preparing` is called once `prepare` has its turn, which may be long in coming.
        """
        self._turns, self._task, self._pinned, self._before_preparing = turns, task, pinned, before_preparing
        self._evaluator = turns.evaluator
        self._machine: Machine | None = None

    @property
    def machine(self) -> Machine:
        return self._machine or self._evaluator.machine

    @property
    def slots(self) -> int:
        return judged_at_once(self._evaluator)

    def machine_for(self, task: Task) -> Machine:
        return self.machine

    def prepare(self, task: Task) -> Preparation:
        with self._turns.turn(task):
            self._before_preparing()
            preparation = self._evaluator.prepare(task)
            self._machine = self._evaluator.machine_for(task)
        return preparation

    def autotune(self, task: Task, *, wait: bool = True) -> Preparation:
        with self._prepared_turn(task):
            return self._evaluator.autotune(task, wait=wait)

    def evaluate(self, task: Task, source: str, seed: int, **options: Any) -> Verdict:
        with self._prepared_turn(task) as turn:
            options["on_stage"] = lambda stage: self._turns.reached(turn, stage)
            return self._evaluator.evaluate(task, source, seed, **options)

    def trace(self, task: Task, source: str | None = None) -> Trace:
        with self._prepared_turn(task):
            return self._evaluator.trace(task, source)

    @contextmanager
    def _prepared_turn(self, task: Task) -> Iterator[Turn]:
        expected = self._machine  # Now, since another call of this task may lead to a new `prepare` meanwhile.
        with self._turns.turn(task) as turn:
            if refusal := self._evaluator.prepare(task).refusal:
                raise MachineError(f"The task qualified before, and now it does not. {refusal}")
            yield turn
            if self._pinned and not (expected and expected.is_like(self._evaluator.machine_for(task))):
                self._turns.may_evict = False  # The devices differ, so each eviction could cost a task its verdicts.
                raise Moved

    def release(self, task: Task) -> None:
        """The end of the `with` block does that."""

    def close(self) -> None:
        """The evaluator is the batch's."""

    def __enter__(self) -> Self:
        self._turns.join(self._task)
        return self

    def __exit__(self, *_: object) -> None:
        self._turns.leave(self._task)


@contextmanager
def sharing(evaluator: Evaluator, threads: int | None = None) -> Iterator[tuple[Turns, ThreadPoolExecutor]]:
    """By default, with as many threads as work that never waits for an LLM can use."""
    threads = threads or min(evaluator.slots, evaluator.capacity)
    with closing(Turns(evaluator)) as turns, thread_pool(threads) as pool:
        yield turns, pool


def each_task(
    evaluator: Evaluator, tasks: Mapping[str, Task], work: Callable[[str, Evaluator], Outcome]
) -> Iterator[tuple[str, Outcome | KernelAgentError]]:
    """Does for many tasks, side by side, what `work` does for one. The outcomes come in the tasks' order."""

    def outcome(name: str) -> Outcome | KernelAgentError:
        try:
            with Share(turns, tasks[name]) as share:
                return work(name, share)
        except KernelAgentError as error:
            return error

    with sharing(evaluator) as (turns, pool):
        yield from zip(tasks, pool.map(outcome, tasks), strict=True)
