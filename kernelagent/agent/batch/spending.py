"""Keeps the requests of all tasks within the batch's limits."""

import threading
import time
from typing import Literal

from kernelagent.agent.llm.interface import LLM, OutOfMoney, OutOfTime, spent_on
from kernelagent.agent.search.clock import earliest, seconds_until
from kernelagent.errors import EndpointError, KernelAgentError
from kernelagent.runs.batch.record import Limits
from kernelagent.runs.exchange import Reply, Request, Usage


class Spending:
    def __init__(self, limits: Limits, cost: float, seconds: float) -> None:
        self._limits, self._cost, self._began = limits, cost, time.monotonic() - seconds
        self._under_way = 0
        self._dearest: float | None = None
        self._closed = self._answered = False
        self._changed = threading.Condition()
        self.never_answered: list[KernelAgentError] = []
        """The failures of an endpoint that has given no reply yet. They would be the same for every task."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def deadline(self) -> float | None:
        return self._began + 60 * self._limits.max_minutes if self._limits.max_minutes else None

    @property
    def stop(self) -> Literal["cost", "minutes"] | None:
        return self._limits.spent(self._cost, self.seconds)

    def complete(self, llm: LLM, request: Request, seconds: float | None) -> Reply:
        """`seconds` are the task's own, and run while it waits for its place."""
        deadline = earliest(self.deadline, None if seconds is None else time.monotonic() + seconds)
        self._admit(deadline)
        reply, spent = None, None
        try:
            reply = llm.complete(request, seconds_until(deadline))
        except Exception as error:
            spent = spent_on(error)
            if isinstance(error, KernelAgentError) and not self._answered:
                self.never_answered.append(error)
            raise
        finally:
            self._settle(reply, spent)
        return reply

    def close(self) -> int:
        """No further request is sent. Returns how many are under way."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            return self._under_way

    def wait_for_replies(self) -> bool:
        """Until no request is under way. Says whether any has ever had a reply."""
        with self._changed:
            self._changed.wait_for(lambda: not self._under_way)
            return self._answered

    def _admit(self, deadline: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.stop or self._has_room(), seconds_until(deadline))
            if self._closed:
                raise EndpointError("The batch is ending.")
            if self.stop == "cost":
                raise OutOfMoney
            if self.stop or seconds_until(deadline) == 0:
                raise OutOfTime
            self._under_way += 1

    def _has_room(self) -> bool:
        """Each request under way is taken to cost as much as the dearest yet, so that they can't all go over."""
        if self._under_way >= self._limits.max_requests:
            return False
        if not (self._limits.max_cost and self._under_way):
            return True
        return self._dearest is not None and self._cost + self._under_way * self._dearest < self._limits.max_cost

    def _settle(self, reply: Reply | None, spent: Usage | None) -> None:
        with self._changed:
            self._under_way -= 1
            if spent:
                self._cost += spent.cost_usd or 0
            if reply:
                self._cost += reply.usage.cost_usd or 0
                self._answered = True
            if reply and not (reply.blocked or reply.limit_raised):  # Those say little of what a whole one costs.
                self._dearest = max(self._dearest or 0, reply.usage.cost_usd or 0)
            self._changed.notify_all()


class Metered:
    """One task's LLM."""

    def __init__(self, llm: LLM, spending: Spending) -> None:
        self._llm, self._spending = llm, spending
        self.limit = llm.limit

    def complete(self, request: Request, seconds: float | None = None) -> Reply:
        return self._spending.complete(self._llm, request, seconds)
