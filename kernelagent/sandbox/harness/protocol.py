"""What the main process, a judge and a worker say to each other. Whatever a worker says may be a lie."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from kernelagent.sandbox.build.request import BuildFailure, BuildRequest, Built
from kernelagent.sandbox.evaluator import Stage
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.profile import Rates, Size
from kernelagent.schema.settings import JudgeSettings, UserData
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Property, Verdict

Kind = Literal["cuda", "cpu"]
GRADIENT = "gradient of "
"""What a gradient's name starts with, among a step's outputs."""
RETURNED = ("output", GRADIENT)
"""The starts of the names of what a step returns. Its other outputs are the tensors that it writes to."""


class Job(BaseModel):
    task: Task
    settings: JudgeSettings
    kind: Kind


# Between the main process and a judge.


class Begin(BaseModel):
    """What a judge does before it has the device. It answers with `Trying`."""

    compile_cache: Path | None
    import_compiler: bool


class Prepare(BaseModel):
    job: Job
    lost: dict[str, str]
    """The steps that took an earlier judge down, with the cause. They are left out."""
    rates: Rates | None = None
    """The device's, if they have been measured."""
    data: UserData = UserData()
    """Not in the job, which workers get too."""
    cautious: bool = False
    """An earlier judge was lost in a trial, perhaps to a size that trips a device assert."""


class Trying(BaseModel):
    """Sent before a step that may take the process down, and with None after it."""

    step: str | None


class Prepared(BaseModel):
    preparation: Preparation
    task_bytes: int = 0
    """Inputs, outputs and weights together."""
    has_room_for_a_rival: bool = False
    caveats: list[str] = []
    """Notes for every verdict."""


class Autotune(BaseModel):
    """Asks for the slow baselines. The judge has the lease, and answers with `Prepared`."""

    lost: dict[str, str]


class TraceBaseline(BaseModel):
    """Asks for the `Trace` of a compiled baseline. The judge then ends, since the profiler has left it slower."""

    name: str
    size: Size


class Lease(BaseModel):
    """Gives the device up while kernels compile, or asks for it back. The answer is the same message."""

    held: bool


class Judge(BaseModel):
    """Followed by the worker's channel and the socket that pauses it, and then by those of the rival's worker."""

    seed: int
    quick: bool = False
    every_size: bool = False
    rival: Verdict | None = None
    lacks: dict[Property, str] = {}
    """What an earlier trial's worker did not survive, with the cause. It is not tried again."""
    shared_device: bool = False
    """Another program is on the GPU, so a slow baseline says nothing about the candidate."""


class Progress(BaseModel):
    stage: Stage


class Ruling(BaseModel):
    verdict: Verdict
    worker_lost: bool = False
    """Only the main process can learn why."""
    doubtful: bool = False
    """A busy machine could have caused this refusal, so it stands only if it recurs."""
    fatal: Property | None = None
    """The worker failed while this was tried, which is no reason to refuse it. It is judged again without that."""
    variant: str = "own"
    """The kind of input that was in use."""
    size: Size | None = None
    """With `SIZES`, the size that was in use; for a correct candidate, an odd one that is worth sanitizing."""


# From the main process to a worker, and from a probe back.


class Assignment(BaseModel):
    job: Job
    source: str
    builds: dict[str, Built | BuildFailure] = {}
    """By the key that the worker gives their request."""


class NeedsBuild(BaseModel):
    requests: dict[str, BuildRequest] = Field(max_length=64)


# Between a judge and a worker.


class Slot(BaseModel):
    """A tensor in the shared buffer."""

    offset: int
    dtype: str
    shape: list[int]
    strides: list[int]


class Terms(BaseModel):
    """What kind of step the task takes. Its methods give input tensors by their numbers, among `count` of them."""

    kind: Kind
    autocast: str | None = None
    mutable: list[int] = []
    """The tensors among forward's arguments that the reference writes to."""
    state: list[str] = []
    """The module's own tensors that it writes to."""
    upstream: list[str] = []
    """The outputs that are given a gradient."""
    input_gradients: dict[str, int] = {}
    weight_gradients: list[str] = []

    @property
    def backward(self) -> bool:
        return bool(self.input_gradients or self.weight_gradients)

    def forward_only(self) -> "Terms":
        return Terms(kind=self.kind, autocast=self.autocast, mutable=self.mutable, state=self.state)

    def carried(self, count: int) -> dict[int, str]:
        return dict(enumerate(self.state, count - len(self.upstream) - len(self.state)))

    def given(self, count: int) -> dict[int, str]:
        return dict(enumerate(self.upstream, count - len(self.upstream)))

    def written(self, count: int) -> dict[int, str]:
        """With the name that each has as an output."""
        return {index: f"{self.title(index, count)} after the call" for index in [*self.mutable, *self.carried(count)]}

    def title(self, index: int, count: int) -> str:
        if name := self.given(count).get(index):
            return f"the upstream gradient of {name}"
        return f"self.{name}" if (name := self.carried(count).get(index)) else f"input tensor {index}"


class Attach(BaseModel):
    """Followed by the shared buffer."""

    size: int
    terms: Terms
    tight: bool
    """The task takes so much of the device that neither side may hold memory it can do without."""


class Idle(BaseModel):
    """Until the candidate is loaded, the worker's model does nothing, and returns a list of such outputs."""

    outputs: list[Slot]
    state: list[Slot]


Loading = Literal["new", "beside", "in_place"]
"""Into a new `ModelNew`; into a second one, which then takes the calls; or over the weights of the one in use, with no
hook run and no version counted, as adapters are merged."""
Rearrangement = Literal["drop_second", "move_weights"]
Delayed = Literal["caller", "default"]


class Rearrange(BaseModel):
    """Goes back to the first instance, or gives the weights new addresses and spoils the old ones."""

    what: Rearrangement


class Load(BaseModel):
    how: Loading = "new"
    stored: dict[str, Slot]
    loose: dict[str, Slot]


class Loaded(BaseModel):
    homeless: list[str] = []
    """The reference's tensors that found no place."""


class Call(BaseModel):
    template: str
    """The arguments, pickled by the judge, with their tensors left out."""
    inputs: list[Slot]
    outputs: dict[str, Slot]
    """Where each output goes, if it has this shape and type."""
    strides: dict[str, list[int]] = {}
    """Those of the reference's outputs."""


class Passes(BaseModel):
    """How a training loop goes about one call's forward and backward pass."""

    other: Literal["before", "after"] | None = None
    """When the forward pass of a second call is made. Its backward pass comes last."""
    frozen: list[str] = []
    """The gradients that are not needed."""
    unused: list[str] = []
    """The outputs that are given no gradient."""


class Between(BaseModel):
    """From a worker whose forward passes have returned, and back to it once the upstream gradients are in place."""


class Turn(BaseModel):
    calls: list[Call]
    timed: bool
    rehearsal: Call | None = None
    """Repeated for a moment before the calls, on inputs of its own. It is neither counted nor checked."""
    core: int | None = None
    restride: bool = False
    """Each call ends with a copy of its outputs to the reference's strides."""
    delayed: Delayed | None = None
    """The calls are made on a side stream, and that one or the default stream is held up meanwhile."""
    replay: bool = False
    """These are the calls of the last `Capture`, and its graph is replayed."""
    passes: Passes | None = None
    """If set, the passes of its one call lie apart."""
    other: Call | None = None

    @property
    def all_calls(self) -> list[Call]:
        return [*self.calls, self.rehearsal] if self.rehearsal else self.calls


class Capture(BaseModel):
    """Asks for a CUDA graph for the turn's calls."""

    turn: Turn


class Inspect(BaseModel):
    """Asks whether forward is one `torch.autograd.Function`, on these inputs."""

    call: Call


class Obstacle(BaseModel):
    cause: str = Field(default="", max_length=400)
    """Why there is no graph, or no such function. Empty if there is."""


class Compiling(BaseModel):
    """A worker has spent this long in a compiler, as it does for Triton. It may come before any answer."""

    seconds: float = Field(ge=0, allow_inf_nan=False)


class Timed(BaseModel):
    """Sent the moment that the outputs are in the buffer."""

    nanoseconds: list[Annotated[int, Field(gt=0, lt=10**15)]]


class Report(BaseModel):
    returned: list[dict[str, str]]
    """For each call, the type, shape and device of each output."""
    strides: list[dict[str, list[Annotated[int, Field(ge=0, lt=2**62)]]]]
    """Outputs are delivered in their own order in memory, so that delivering costs the same whatever that is."""
    other_strides: bool
    """An output's strides differ from the reference's."""
    aliases: list[tuple[str, str]] = Field(max_length=1000)
    """Of the last call: each output that shares memory, and with what."""
    called_extension: bool
    peak_bytes: int = Field(ge=0, lt=2**50)
    """Of the last untimed call."""


class Weigh(BaseModel):
    """Asks for `Held`."""


class Held(BaseModel):
    bytes: int = Field(gt=-(2**50), lt=2**50)
    """What the worker holds between calls, over what it held before it loaded the candidate."""


class Failed(BaseModel):
    status: Literal["no_code", "build_error", "runtime_error", "timeout", "rejected"]
    message: str = Field(max_length=20_000)
