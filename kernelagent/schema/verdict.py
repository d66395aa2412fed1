"""What the evaluator says of a candidate."""

import math
import re
from statistics import geometric_mean
from typing import Literal

from pydantic import BaseModel

from kernelagent.schema.baselines import BaselineTimes
from kernelagent.schema.profile import Size

Status = Literal["ok", "no_code", "build_error", "runtime_error", "timeout", "wrong", "rejected", "harness_error"]
Truth = Literal["float64", "float32", "reference"]

Property = Literal["stream", "capture", "instances", "weights", "nan", "function"]
"""Of a drop-in. It works on its caller's stream; it can be captured in a CUDA graph if the reference can; its
instances don't disturb each other; it reads the weights as they are at the call; and it hides no NaN. With
`--backward`, its forward is one `torch.autograd.Function` of the inputs and weights, which saves tensors through
`save_for_backward` alone."""


class Speedup(BaseModel):
    """How many times faster than each baseline; None where it was not measured."""

    eager: float | None = None
    """Of plain calls, as is `compile`."""
    compile: float | None = None
    best: float | None = None
    """Over the fastest baseline that is as accurate as the reference. The candidate's call or replay counts."""
    tf32: float | None = None
    """The same with TF32 allowed to the baselines; for a float32 task on a GPU."""


class Ratio(BaseModel):
    """A speed-up with its 95% interval."""

    speedup: float
    low: float
    high: float

    @property
    def is_slower(self) -> bool:
        """By more than the clock's own error."""
        return self.high < 0.99


class Timing(Ratio, BaselineTimes):
    """The headline: the speed-up over the best baseline."""

    baseline: str
    rounds: int
    signed: bool = False
    """The candidate was clearly slower on signed inputs, so its time is on those."""
    restrided: bool = False
    """The candidate's time includes a copy of its outputs to the reference's strides."""


class Match(Ratio):
    """The speed-up over another candidate, from rounds in which the two took turns."""

    against: str = ""
    """An attempt's id. The evaluator leaves it empty."""


class SizeTiming(BaseModel):
    """A candidate at one entry of the task's `SIZES`."""

    size: Size
    time_ms: float
    graph_ms: float | None = None
    speedup: Speedup
    timing: Timing

    @property
    def fastest_ms(self) -> float:
        return min(self.time_ms, self.graph_ms or math.inf)


class Accuracy(BaseModel):
    """The relative L2 error that came nearest to its bound, over all outputs and kinds of input."""

    error: float
    allowed: float
    truth: Truth
    """Where float64 cannot run or fit, `float32` stands in for a half type, and else the `reference`'s own output."""


class Verdict(BaseModel):
    """One candidate, judged."""

    candidate: str = ""
    """A path or an attempt's id. The evaluator leaves it empty."""
    status: Status
    message: str
    """The cause of a refusal, or the times, written for the model that made the candidate."""
    drop_in: bool | None = None
    """Whether it lacks nothing that the settings ask for; None unless it is correct."""
    lacks: list[Property] = []
    """With `--frozen-weights`, a drop-in may lack `weights`."""
    time_ms: float | None = None
    """A plain call."""
    graph_ms: float | None = None
    """A replay of the call in a CUDA graph; None if it cannot be replayed."""
    speedup: Speedup = Speedup()
    timing: Timing | None = None
    sizes: list[SizeTiming] = []
    """For a task with `SIZES`, in their order. The times and speed-ups above are then geometric means over these."""
    matches: list[Match] = []
    """In a search, against the candidates that it has challenged."""
    extra_bytes: int | None = None
    """What the candidate holds between calls beyond the reference's weights: packed weights, workspaces, graphs."""
    peak_bytes: int | None = None
    """With `--backward` on a GPU: the most that a step takes beside inputs and weights, at the size where that is
    highest. Its outputs, its gradients and `extra_bytes` count."""
    baselines_peak_bytes: dict[str, int] = {}
    """The same for the baselines, by their names."""
    accuracy: Accuracy | None = None
    seed: int | None = None
    """The weights and every input were drawn from it."""
    build: Literal["fast", "stock"] | None = None
    notes: list[str] = []
    """What the user should know about this measurement."""

    @property
    def by_size(self) -> list[SizeTiming]:
        """`sizes`, or else the figures of the task's only size. Empty if it was not timed."""
        if self.sizes or not (self.status == "ok" and self.time_ms and self.timing):
            return self.sizes
        return [
            SizeTiming(size={}, time_ms=self.time_ms, graph_ms=self.graph_ms, speedup=self.speedup, timing=self.timing)
        ]

    @property
    def fastest_ms(self) -> float | None:
        """The time that ranks: at each size, the lower of the call and the replay."""
        return geometric_mean(each.fastest_ms for each in self.by_size) if self.by_size else None


def without_folders(text: str) -> str:
    """Cuts absolute paths down to the file's name. Messages are stored in runs, which get passed around."""
    return re.sub(r"""(?<![^\s"'(=])/(?:[\w.@+-]+/)+""", "", text)
