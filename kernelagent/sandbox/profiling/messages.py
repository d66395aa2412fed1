"""What passes between the main process and those that trace. They run the candidate, so what they say may be a lie."""

from typing import Annotated

from pydantic import BaseModel, Field

from kernelagent.sandbox.harness.protocol import Assignment
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.schema.profile import Size, Trace

WARM_UP_CALLS = 3
"""Enough for a candidate to pack its weights and capture its graphs."""


class Tracing(BaseModel):
    assignment: Assignment
    """With no source, for the reference."""
    size: Size


class Traced(BaseModel):
    trace: Trace
    symbols: dict[str, Annotated[str, Field(pattern=r"^[\w$.]+$")]] = {}
    """Of the candidate's own kernels, by their names in the trace."""


class Examination(BaseModel):
    command: list[str]
    """The tool and its options."""
    caching: bool = True
    """The candidate's tensors come from PyTorch's caching allocator."""
    until: str | None = None
    """A pattern in the tool's output after which the rest is not waited for."""
    counters: bool = False
    """The tool reads the GPU's performance counters."""
    warm_up_calls: int = 0
    variant: str = "own"
    size: Size | None = None


class Launch(BaseModel):
    examination: Examination
    assignment: Assignment
    policy: Policy
    confinement_required: bool


class Signal(BaseModel):
    """From the process when it has imported torch, and to it when the device is leased."""


class Log(BaseModel):
    text: str
    returned: bool
    """The call came to its end."""
