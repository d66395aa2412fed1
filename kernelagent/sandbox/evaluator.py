"""The seam between the search and the devices."""

import secrets
from collections.abc import Callable
from typing import Literal, Protocol, Unpack

from pydantic import BaseModel
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes only this one.

from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.profile import Trace
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict

Stage = Literal["building", "queued", "checking", "timing", "sanitizing"]
OnStage = Callable[[Stage], None]


class Rival(BaseModel):
    """A correct candidate for another to take turns with."""

    source: str
    verdict: Verdict
    """It says at which sizes the rival is timed as a replay, and on signed inputs."""


class Options(TypedDict, total=False):
    """How one candidate is judged. Each is off unless it is given."""

    sanitize: bool
    """Also run a correct candidate under compute-sanitizer, where that is installed."""
    stock: bool
    """Build with stock `load_inline`."""
    quick: bool
    """End the timing once it is precise enough to rank candidates."""
    every_size: bool
    """Also try each value of each size keyword, as far as a minute allows."""
    rival: Rival | None
    """The verdict has a match against it, if it runs and there is room for both."""


class Evaluator(Protocol):
    """All work on a device goes through one of these. Every method may be called from several threads."""

    @property
    def machine(self) -> Machine:
        """The first device. All are of its `kind`, but a task's times belong to `machine_for`."""

    @property
    def devices(self) -> int:
        """How many devices there are. It falls when one is lost, and so do `capacity` and `slots`."""

    @property
    def capacity(self) -> int:
        """How many tasks may be prepared and not yet released. The caller keeps to it."""

    @property
    def slots(self) -> int:
        """How many `evaluate` calls are worth having under way at once."""

    def prepare(self, task: Task) -> Preparation:
        """Qualifies the task and times its quick baselines, once."""

    def autotune(self, task: Task, *, wait: bool = True) -> Preparation:
        """Under `--baseline best`, adds the slow baselines, once. Later verdicts are against those too.

        Without `wait` that goes on in the background, and the task's other calls wait for it.
        """

    def machine_for(self, task: Task) -> Machine:
        """The device that measures the task, from `prepare` until `release`."""

    def evaluate(
        self, task: Task, source: str, seed: int, *, on_stage: OnStage | None = None, **options: Unpack[Options]
    ) -> Verdict:
        """Builds, checks and times a candidate for a task that qualifies. A `harness_error` was retried already."""

    def trace(self, task: Task, source: str | None = None) -> Trace:
        """The kernels of a correct candidate, or else of the best baseline, for a task that qualifies."""

    def release(self, task: Task) -> None:
        """Frees what is held for the task, refused or not. No call for an equal task may be under way."""

    def close(self) -> None:
        """Ends every process. Calls under way in other threads raise `MachineError`."""


def new_seed() -> int:
    """A seed that no candidate can guess, small enough for any JSON reader."""
    return secrets.randbits(53)
