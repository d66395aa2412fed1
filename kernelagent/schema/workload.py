"""What is measured of a whole workload."""

from pydantic import BaseModel, Field

from kernelagent.schema.verdict import Ratio


class Setting(BaseModel):
    """One of PyTorch's own ways to run the workload."""

    name: str
    lines: list[str] = []
    """Python that puts `model` into it."""
    uncompiled: str | None = None
    """The setting that is the same but for `torch.compile`. None: this one is not compiled."""


class Timed(Setting):
    time_ms: float | None = None
    peak_bytes: int | None = None
    error: str | None = None
    """Why it has no time."""


class Block(BaseModel):
    """One kind of call to the submodules that are alike."""

    task: str
    path: str
    """Of one of them."""
    instances: int
    calls: int
    time_ms: float = Field(ge=0, allow_inf_nan=False)
    """Of all the calls. Inside a compiled region it is an estimate."""
    floor_ms: float = Field(ge=0, allow_inf_nan=False)
    """0 if another program was on the GPU."""
    share: float
    """Of the baseline's time."""
    in_baseline: bool = True
    """False for calls that are of this kind only while the model is not compiled."""


class Survey(BaseModel):
    """`workload.json`: what was learnt before any kernel."""

    workload: str
    """The file's name."""
    id: str = Field(pattern=r"^[0-9a-f]{32}$")
    """Under it, the machine that ran the workload notes where that is."""
    device: str
    settings: list[Timed]
    baseline: Timed
    """The fastest of those."""
    blocks: list[Block]
    notes: list[str] = []

    @property
    def most_speedup(self) -> float:
        """If every block ran at its floor."""
        total = self.baseline.time_ms or 1
        gain = sum(max(0, block.time_ms - block.floor_ms) for block in self.blocks if block.in_baseline)
        return total / max(total - gain, 0.01 * total)


class Difference(BaseModel):
    """Relative L2 errors of the model's output that comes nearest to its bound."""

    error: float
    plain: float
    """The same for the model without kernels."""
    allowed: float
    truth: str
    """The dtype of the run that they are against, or `plain` if no higher precision could run."""


class Outcome(BaseModel):
    """`outcome.json`: the patched workload, in turns with the baseline."""

    attempts: dict[str, str] = {}
    """By task, the attempt that was its best."""
    rejected: dict[str, str]
    """By task, why that was not kept."""
    baseline: Timed
    patched: Timed | None = None
    """None if no kernel helps."""
    speedup: Ratio | None = None
    served: float | None = None
    """The share of the calls to patched submodules that a kernel took."""
    difference: Difference | None = None
    usage: list[str] = []
    """Python that gets the measured speed."""
