"""The time that a search has taken, over all the processes that have worked on it."""

import time
from contextlib import suppress
from typing import Self

from kernelagent.errors import MachineError
from kernelagent.runs.store import Store


class Clock:
    def __init__(self, store: Store, deadline: float | None = None) -> None:
        """`deadline` is that of the run's batch, by `time.monotonic`."""
        self._store, minutes = store, store.run.header.budget.max_minutes
        self._began = time.monotonic() - store.run.header.seconds
        self._deadline = earliest(deadline, self._began + 60 * minutes if minutes else None)

    @property
    def seconds_left(self) -> float | None:
        """None if there is no limit."""
        return seconds_until(self._deadline)

    @property
    def is_up(self) -> bool:
        return self.seconds_left == 0

    def save(self) -> None:
        self._store.save_header(seconds=time.monotonic() - self._began)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(MachineError):  # It must not hide what ended the search.
            self.save()


def earliest(*deadlines: float | None) -> float | None:
    return min((deadline for deadline in deadlines if deadline is not None), default=None)


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())
