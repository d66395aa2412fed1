"""What passes between the main process and those that trace. They run the candidate, so what they say may be a lie."""

from typing import Annotated

from pydantic import BaseModel, Field

from kernelagent.sandbox.harness.protocol import Assignment
from kernelagent.sandbox.profiling.figures import Size, Trace

WARM_UP_CALLS = 3
"""Enough for a candidate to pack its weights and capture its graphs."""


class Tracing(BaseModel):
    """It follows `Begin`."""

    assignment: Assignment
    """With no source, for the reference."""
    size: Size
    method: str = "eager"
    """By which the reference runs."""
    cudnn_tuning: bool = False


class Traced(BaseModel):
    trace: Trace
    symbols: dict[str, Annotated[str, Field(pattern=r"^[\w$.]+$")]] = {}
    """Of the candidate's own kernels, by their names in the trace."""
