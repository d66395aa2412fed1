"""One task's share of a batch's evaluator. To the search it is an evaluator like any other."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Self

from kernelagent.agent.batch.turns import Turn, Turns
from kernelagent.agent.search.judging import judged_at_once
from kernelagent.errors import MachineError
from kernelagent.sandbox.evaluator import Evaluator, Rival, Stage
from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.profile import Trace
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict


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

    def evaluate(
        self,
        task: Task,
        source: str,
        seed: int,
        *,
        sanitize: bool = False,
        stock: bool = False,
        quick: bool = False,
        every_size: bool = False,
        rival: Rival | None = None,
        on_stage: Callable[[Stage], None] | None = None,
    ) -> Verdict:
        with self._prepared_turn(task) as turn:
            return self._evaluator.evaluate(
                task,
                source,
                seed,
                sanitize=sanitize,
                stock=stock,
                quick=quick,
                every_size=every_size,
                rival=rival,
                on_stage=lambda stage: self._turns.reached(turn, stage),
            )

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
    pool = ThreadPoolExecutor(threads or min(evaluator.slots, evaluator.capacity), thread_name_prefix="task")
    with closing(Turns(evaluator)) as turns:
        try:
            yield turns, pool
        finally:
            # Not waited for: after Ctrl-C, it is closing the evaluator that ends the calls under way.
            pool.shutdown(wait=False, cancel_futures=True)
