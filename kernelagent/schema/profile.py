"""What profiling finds, as data."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Size = dict[str, int]
"""Keyword arguments for `get_inputs`."""
MAX_KERNELS = 32


class Rates(BaseModel):
    """What the device was measured to do, and the limits that it reports."""

    bytes_per_second: float
    """Of a large copy, reads and writes together."""
    flops: dict[str, float]
    """Per second, of a large matmul: in `float32`, and on a GPU also in `tf32` and `half`."""
    has_float8: bool = False
    """Its tensor cores multiply float8, at twice the rate of `half`."""
    call_ms: float
    """A call that launches one empty kernel and waits for it."""
    cache_bytes: int
    """A GPU's L2, or a CPU's largest cache."""
    shared_bytes: int | None = None
    """The most shared memory that a block can opt in to."""
    registers: int | None = None
    """Of one multiprocessor, as is `threads`."""
    threads: int | None = None
    vectors: str | None = None
    """A CPU's widest vector instructions, such as `AVX512`."""


class Operator(BaseModel):
    """All of eager's calls of one operator on arguments of the same shapes."""

    name: str
    """Such as `addmm`."""
    arguments: str
    """Such as `float32[128, 512], float32[512, 64]`."""
    shapes: list[list[int]] = []
    """Of its first four tensors."""
    dtype: str = ""
    """In which its products are computed."""
    calls: int
    ms: float
    """On the device, for all its calls, as are `flops` and `bytes`."""
    flops: int
    """Of matmuls, convolutions and attention. Other arithmetic is not counted."""
    bytes: int
    """Read and written."""


class Floor(BaseModel):
    """The least time that the device's rates allow."""

    bytes: int
    """Inputs and weights read once, and outputs written once."""
    flops: int
    memory_ms: float
    compute_ms: float
    """At the best rate that the precision allows. An algebraic rewrite can go below it."""
    call_ms: float

    @property
    def ms(self) -> float:
        return max(self.memory_ms, self.compute_ms) + self.call_ms

    @property
    def bound(self) -> Literal["memory", "compute", "launch"]:
        if self.call_ms > max(self.memory_ms, self.compute_ms):
            return "launch"
        return "memory" if self.memory_ms >= self.compute_ms else "compute"

    def under(self, ms: float) -> float:
        """The floor for a candidate this fast. One well below the floor has cut the FLOPs, which leaves the bytes."""
        return self.ms if ms > 0.9 * self.ms else min(ms, self.memory_ms + self.call_ms)

    def share(self, ms: float) -> float:
        """How much of the floor's speed a candidate this fast has; 1 at best."""
        return min(1, self.under(ms) / ms)


class Profile(BaseModel):
    """One eager call of the reference."""

    operators: list[Operator]
    """The slowest first, and at most thirty. Views are left out."""
    calls: int
    """Of all operators, listed or not, as is `busy_ms`."""
    busy_ms: float
    """What the eager time has beyond this is spent in Python and in launches."""
    floor: Floor
    rates: Rates


class Kernel(BaseModel):
    """One launch; in a call with too many to list, all of one kernel. On the CPU: all calls of one operator."""

    model_config = ConfigDict(allow_inf_nan=False)

    name: str = Field(max_length=300)
    calls: int = Field(ge=0)
    ms: float = Field(ge=0)
    """Where kernels overlap, only the time by which it outlasts the others."""
    place: int = 0
    """In the order of the call."""
    own: bool = False
    """It is the candidate's own code, not a library's."""
    grid: list[int] | None = Field(default=None, max_length=3)
    block: list[int] | None = Field(default=None, max_length=3)
    registers: int | None = None
    """For each thread, as is `local_bytes`."""
    local_bytes: int | None = None
    """Spilled registers, and arrays that were not kept in registers."""
    shared_bytes: int | None = None
    metrics: dict[str, float] = Field(default={}, max_length=16)
    """From Nsight Compute, in percent, by a name fit for prose, such as `DRAM throughput`."""


class Trace(BaseModel):
    """The kernels of one call, of the reference or of a candidate. It explains a verdict, and never changes one."""

    kernels: list[Kernel] = Field(default=[], max_length=MAX_KERNELS)
    """The slowest first. Empty if tracing failed."""
    launches: int = 0
    """Of all kernels, listed or not, as is `busy_ms`."""
    busy_ms: float = Field(default=0, ge=0, allow_inf_nan=False)
    size: Size = {}
    baseline: str | None = None
    """For the reference, the method by which it ran, such as `compile`."""
    notes: list[Annotated[str, Field(max_length=400)]] = Field(default=[], max_length=8)
    """What could not be measured, and why."""

    def in_order(self, most: int) -> list[Kernel]:
        """The slowest, as they ran."""
        return sorted(self.kernels[:most], key=lambda kernel: kernel.place)
