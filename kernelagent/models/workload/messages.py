"""What the main process and a workload's processes say to each other."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.schema.baselines import Level
from kernelagent.schema.settings import Precision
from kernelagent.schema.workload import Block, Difference, Setting


class FirstRun(BaseModel):
    file: Path
    folder: Path
    """The working folder."""
    level: Level


class Workload(FirstRun):
    """What its first run showed. It holds paths of this machine, so it is never stored with a run."""

    kind: Literal["cuda", "cpu"]
    files: list[Path]
    listed: list[Path]
    """The folders whose entries it lists."""
    variables: list[str]
    entries: list[str]
    """The paths of the outermost modules that `run` calls."""
    trains: bool
    peak_bytes: int
    settings: list[Setting]


class Load(BaseModel):
    """The process confines itself, loads the model, patches it and warms it up."""

    workload: Workload
    variables: dict[str, str]
    policy: Policy
    confined: bool
    setting: Setting
    export: Path | None = None
    pretend: bool = False
    """Nothing is compiled, but the model is told that it is, and so makes the calls that it would make then."""


class Time(BaseModel):
    runs: int


class Times(BaseModel):
    ms: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] = Field(min_length=1)


class Weigh(BaseModel):
    pass


class Weighed(BaseModel):
    peak_bytes: int | None


class Profile(BaseModel):
    pass


class Profiled(BaseModel):
    busy_ms: float | None
    """That a GPU's kernels take in one run."""


class FindBlocks(BaseModel):
    time_ms: float
    busy_ms: float
    precision: Precision
    shared_device: bool = False
    """Another program is on the GPU. Its rates would seem low, and a block already at its floor, so none is taken."""


class Blocks(BaseModel):
    blocks: list[Block]
    sources: dict[str, str]
    """By task."""
    notes: list[str]


class Record(BaseModel):
    """Saves the model's outputs, and those of a run in higher precision."""

    file: Path


class Compare(Record):
    pass


class Compared(BaseModel):
    difference: Difference
    served: int
    fallbacks: dict[str, int]


class Done(BaseModel):
    pass


class Failure(BaseModel):
    message: str = Field(max_length=4000)
