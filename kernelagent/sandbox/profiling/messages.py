"""What passes between the main process and those that trace. They run the candidate, so what they say may be a lie."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from kernelagent.sandbox.harness.protocol import Assignment
from kernelagent.sandbox.profiling.figures import Size, Trace

WARM_UP_CALLS = 3
"""Enough for a candidate to pack its weights and capture its graphs."""


class TracedBaseline(BaseModel):
    method: str
    autotuned: bool
    compile_cache: Path | None
    """The judge's, from which its kernels are loaded."""


class Tracing(BaseModel):
    assignment: Assignment
    """With no source, for the reference."""
    size: Size
    baseline: TracedBaseline | None = None


class Traced(BaseModel):
    trace: Trace
    symbols: dict[str, Annotated[str, Field(pattern=r"^[\w$.]+$")]] = {}
    """Of the candidate's own kernels, by their names in the trace."""
