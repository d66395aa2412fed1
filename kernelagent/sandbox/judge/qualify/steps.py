"""The steps of qualification that a task can do without, even if they take the judge's process down."""

from collections.abc import Callable

import torch

from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.modules import explain
from kernelagent.sandbox.judge.refusal import Unfit

NO_ROOM = "it does not fit in memory"


class DeviceLost(Exception):
    """A device assert has made this process useless."""


class Fatal(Unfit):
    """Found in an optional step, but a reason to refuse the task."""


class Steps:
    def __init__(self, hardware: Hardware, lost: dict[str, str], announce: Callable[[str | None], None]) -> None:
        """`lost` took earlier judges down. `announce` names the step under way, and starts its time limit afresh."""
        self.announce, self._hardware = announce, hardware
        self.deadly = list(lost)
        self.notes: list[str] = []
        self._failed = dict(lost)

    def failure(self, step: str, attempt: Callable[[], object]) -> str | None:
        """Tries the step, and returns the cause if it fails."""
        if step not in self._failed:
            self.announce(step)
            try:
                attempt()
                self._hardware.synchronize()
            except Fatal:
                raise
            except Exception as error:  # noqa: BLE001 - the task's own code, or the compiler's
                self._require_healthy_device()
                self._failed[step] = briefly(error)
            self.announce(None)
        return self._failed.get(step)

    def optional(self, step: str, consequence: str, attempt: Callable[[], object]) -> bool:
        """Whether the step worked. If not, a note says so."""
        if (cause := self.failure(step, attempt)) is not None:
            self.notes.append(f"{consequence}: {cause.rstrip('.')}.")
        return cause is None

    def _require_healthy_device(self) -> None:
        try:
            self._hardware.synchronize()
        except RuntimeError:
            raise DeviceLost from None


def briefly(error: Exception) -> str:
    if isinstance(error, Unfit):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return NO_ROOM
    error = getattr(error, "inner_exception", error)  # torch.compile wraps the compiler's own.
    lines = [line for line in explain(error).splitlines() if line.strip()]
    return next((line for line in lines if line.startswith(type(error).__name__)), lines[-1])[:300]
