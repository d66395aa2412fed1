"""What passes between the main process, the relay and the nodes. Nothing else is sent to a cluster."""

from typing import Any, Literal

from pydantic import BaseModel

from kernelagent.sandbox.evaluator import Options, Stage
from kernelagent.schema.preparation import Machine
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task


class Join(BaseModel):
    address: str
    device: str
    settings: JudgeSettings
    confined: bool


class Connected(BaseModel):
    """Ray has accepted the relay as a driver."""


class Open(BaseModel):
    kind: Literal["cuda", "cpu"]
    settings: JudgeSettings
    confined: bool
    sharing: int
    """How many evaluators the node gets."""
    threads: int
    """This one's share of the node's CPUs."""


class Member(BaseModel):
    machine: Machine
    capacity: int
    slots: int


class Joined(BaseModel):
    members: list[Member]


class Call(BaseModel):
    """One call of the `Evaluator` Protocol."""

    member: int
    method: Literal["prepare", "autotune", "evaluate", "trace", "release"]
    task: Task
    arguments: dict[str, Any] = {}
    """The others, but for the `options` of `evaluate`."""
    options: Options = {}


class Failure(BaseModel):
    cause: Literal["usage", "task", "machine", "lost"]
    message: str


class Answer(BaseModel):
    """Any number with a stage, then one without."""

    stage: Stage | None = None
    result: Any = None
    """What the call returned, as JSON."""
    failure: Failure | None = None
