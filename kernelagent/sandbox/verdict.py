"""What the evaluator says of a candidate."""

import re
from typing import Literal

from pydantic import BaseModel

from kernelagent.sandbox.profiling.figures import Size

Status = Literal["ok", "no_code", "build_error", "runtime_error", "timeout", "wrong", "rejected", "harness_error"]


class Speedup(BaseModel):
    """How many times faster than each baseline; None where it was not measured."""

    eager: float | None = None
    compile: float | None = None


class Timing(BaseModel):
    """The headline: the speed-up over the faster baseline, with its 95% interval."""

    baseline: Literal["eager", "compile"]
    speedup: float
    low: float
    high: float
    eager_ms: float
    compile_ms: float | None = None
    rounds: int

    @property
    def is_slower(self) -> bool:
        """By more than the clock's own error."""
        return self.high < 0.99


class SizeTiming(BaseModel):
    """A candidate at one entry of the task's `SIZES`."""

    size: Size
    time_ms: float
    speedup: Speedup
    timing: Timing


class Accuracy(BaseModel):
    """The relative L2 error that came nearest to its bound, over all outputs and kinds of input."""

    error: float
    allowed: float
    truth: Literal["float64", "float32", "reference"]
    """Where float64 cannot run or fit, `float32` stands in for a half type, and else the `reference`'s own output."""


class Verdict(BaseModel):
    """One candidate, judged."""

    candidate: str = ""
    """A path or an attempt's id. The evaluator leaves it empty."""
    status: Status
    message: str
    """The cause of a refusal, or the times, written for the model that made the candidate."""
    time_ms: float | None = None
    speedup: Speedup = Speedup()
    timing: Timing | None = None
    sizes: list[SizeTiming] = []
    """For a task with `SIZES`, in their order. The times and speed-ups above are then geometric means over these."""
    extra_bytes: int | None = None
    """What the candidate holds between calls beyond the reference's weights: packed weights, workspaces, graphs."""
    accuracy: Accuracy | None = None
    seed: int | None = None
    """The weights and every input were drawn from it."""
    build: Literal["fast", "stock"] | None = None
    notes: list[str] = []
    """What the user should know about this measurement."""


def without_folders(text: str) -> str:
    """Cuts absolute paths down to the file's name. Messages are stored in runs, which get passed around."""
    return re.sub(r"""(?<![^\s"'(=])/(?:[\w.@+-]+/)+""", "", text)
