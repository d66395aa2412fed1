"""What passes between the main process, the relay and the nodes. Nothing else is sent to a cluster."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from kernelagent.errors import KernelAgentError, MachineError, TaskError, UsageError
from kernelagent.sandbox.devices.pool import MemberLost
from kernelagent.sandbox.evaluator import Options, Stage
from kernelagent.schema.preparation import Machine
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task

_ERRORS = {error.__name__: error for error in (UsageError, TaskError, MachineError, MemberLost)}


class Open(BaseModel):
    """For the whole cluster, and then for each of its devices."""

    address: str
    device: str
    settings: JudgeSettings
    confined: bool
    sharing: int = 1
    """How many evaluators the node gets."""


class Member(BaseModel):
    machine: Machine
    capacity: int
    slots: int


class Call(BaseModel):
    """One call of the `Evaluator` Protocol."""

    member: int
    method: Literal["prepare", "autotune", "evaluate", "trace", "release"]
    task: Task
    arguments: dict[str, Any] = {}
    """The others, but for the `options` of `evaluate`."""
    options: Options = {}


class Answer(BaseModel):
    """Any number with a stage, then one without."""

    stage: Stage | None = None
    result: Any = None
    """What the call returned, as JSON."""
    error: tuple[str, str] | None = None
    """What it raised instead: the class and the text."""

    @classmethod
    def of(cls, work: Callable[[], object]) -> "Answer":
        try:
            return cls(result=work())
        except KernelAgentError as error:
            return cls(error=(type(error).__name__, str(error)))

    def value(self) -> Any:
        if self.error:
            raise _ERRORS.get(self.error[0], MachineError)(self.error[1])
        return self.result
