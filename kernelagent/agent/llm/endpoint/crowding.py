"""Sends fewer requests at once to a server whose requests share one context, once they have filled it."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kernelagent.agent.llm.endpoint.failures import Failure


class Crowding:
    def __init__(self) -> None:
        self._most = math.inf
        self._under_way = 0
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        while self._under_way >= self._most:
            self._freed.clear()
            await self._freed.wait()
        self._under_way += 1
        most_before = self._most
        try:
            yield
        except Failure as failure:
            # All that were under way fail together, and only the first of them halves the number.
            if failure.is_crowded_out and self._most == most_before and self._under_way > 1:
                self._most = self._under_way // 2
            raise
        finally:
            self._under_way -= 1
            self._freed.set()
