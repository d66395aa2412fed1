"""The machine, and what is learnt of a task on it before any candidate."""

import math
from typing import Literal

from pydantic import BaseModel

from kernelagent.schema.baselines import BaselineTimes
from kernelagent.schema.profile import Profile, Size


class Machine(BaseModel):
    """Where candidates are measured. Times from two machines are comparable only if one `is_like` the other."""

    kind: Literal["cuda", "cpu"]
    name: str
    """Such as `NVIDIA H100 80GB HBM3`."""
    memory_bytes: int
    cores: int
    """Multiprocessors of a GPU; the threads that PyTorch uses on a CPU."""
    capability: str | None = None
    """A GPU's compute capability, such as `9.0`."""
    driver: str | None = None
    torch: str
    cuda: str | None = None
    python: str

    def is_like(self, other: "Machine") -> bool:
        """Rented machines of one kind differ in their patch releases, and in the memory that those reserve."""
        return self._essentials() == other._essentials() and math.isclose(
            self.memory_bytes, other.memory_bytes, rel_tol=0.02
        )

    def _essentials(self) -> tuple[object, ...]:
        releases = (self.driver or "").split(".")[:1], self.python.split(".")[:2]
        return self.kind, self.name, self.cores, self.capability, self.torch, self.cuda, releases


class Value(BaseModel):
    """One input, output or weight of the reference."""

    name: str
    """Such as `inputs[0]`, `output['logits']` or `norm.bias`."""
    dtype: str
    """Such as `float32`; the Python type's name for what is not a tensor."""
    shape: list[int] | None = None
    """None for what is not a tensor."""
    strides: list[int] | None = None
    literal: str | None = None
    """The repr of what is not a tensor; None if it changes from draw to draw."""


class ListedSize(BaselineTimes, BaseModel):
    """The reference at one entry of the task's `SIZES`."""

    size: Size
    inputs: list[Value] = []
    outputs: list[Value] = []
    profile: Profile | None = None


class Span(BaseModel):
    """The values of one keyword of `get_inputs` that a candidate must serve, both ends included."""

    low: int
    high: int
    step: int = 1
    """Only `low`, `low + step` and so on: the reference itself fails on the values between."""


class Formula(BaseModel):
    """`factor` times the product of the keywords, plus `offset`. A keyword may be named twice; a constant has none."""

    keywords: list[str] = []
    factor: int = 0
    offset: int = 0

    def at(self, size: Size) -> int:
        return self.factor * math.prod(size[keyword] for keyword in self.keywords) + self.offset


class Form(BaseModel):
    """How the `Value` of this name follows from the size. None stands where no formula fits every size tried."""

    name: str
    shape: list[Formula | None] | None = None
    """None for what is not a tensor, as is `strides`."""
    strides: list[Formula | None] | None = None
    """They hold wherever the axis has more than one element."""
    contiguous: bool = False
    """At every size tried. That settles the strides, with or without formulas."""
    value: Formula | None = None
    """For an integer argument."""


class ClassSource(BaseModel):
    """Code that the task's model runs, and that is in none of the task's own files."""

    name: str
    """Such as `transformers.models.llama.modeling_llama.LlamaMLP`."""
    source: str


class Preparation(BaselineTimes, BaseModel):
    """What was learnt of a task before any candidate.

    With `SIZES`, the values and the profile are those of the size at which eager is slowest, and the times are
    geometric means over the sizes.
    """

    refusal: str | None = None
    """Why no verdict on this task could be trusted, with the file and line if it is broken. None: it qualifies."""
    inputs: list[Value] = []
    outputs: list[Value] = []
    weights: list[Value] = []
    variants: list[str] = []
    """The kinds of input that candidates are checked on."""
    advice: dict[str, str] = {}
    """For the prompt: what it takes to be right on each of those, by its description."""
    disturbed: bool = False
    """Another program used the device, so the times and the floor may be far off."""
    autotuned: bool = False
    """The slow baselines have been tried, and the others timed again with cuDNN's own tuning."""
    uses_tf32: bool | None = None
    """Whether eager, at PyTorch's defaults, was seen to use TF32. None where float64 does not run."""
    written_inputs: list[str] = []
    """The inputs that it writes to, such as `inputs[4]`."""
    written: list[str] = []
    """The module's own buffers and tensor attributes that forward writes to: a cache, running statistics."""
    autocast: str | None = None
    """The task's `AUTOCAST`, such as `bfloat16`. Forward runs under it, and the backward pass outside."""
    gradients: list[str] = []
    """With `--backward`: the inputs and the weights that get a gradient, such as `inputs[0]` and `norm.weight`."""
    upstream: list[str] = []
    """With `--backward`: the outputs that are given one."""
    saved: list[Value] = []
    """What eager saves for its backward pass beside inputs and weights, largest first, named by what made each."""
    baselines_peak_bytes: dict[str, int] = {}
    """With `--backward` on a GPU: as a verdict's `peak_bytes`, for each baseline that is a plain call."""
    profile: Profile | None = None
    sizes: list[ListedSize] = []
    """In the order of the task's `SIZES`; empty without one, as is `spans`."""
    spans: dict[str, Span] = {}
    max_product: int | None = None
    """If set, only sizes whose keywords multiply to at most this are checked, and so only they must be served."""
    forms: list[Form] = []
    """With `SIZES`: of each input and output tensor, and of each other argument that changes with the size."""
    skipped_variants: list[str] = []
    """The kinds of input that the task turns off with `SKIP_VARIANTS`."""
    user_weights: bool = False
    """Candidates are also checked under the user's own weights."""
    user_inputs: int = 0
    """On how many calls with the user's own inputs they are also checked."""
    user_digest: str = ""
    """A short hash of those tensors, which tells when others are given."""
    sources: list[ClassSource] = []
    notes: list[str] = []
    """What the user should know: a baseline that failed, a kind of input that was dropped, a busy GPU."""

    @property
    def profiles(self) -> list[Profile | None]:
        """One for each listed size, or else the task's only one."""
        return [listed.profile for listed in self.sizes] or [self.profile]

    @property
    def slowest_first(self) -> list[ListedSize]:
        return sorted(self.sizes, key=lambda listed: -(listed.eager_ms or 0))
