"""What the builder and a confined compiler say to each other."""

from pathlib import Path

from pydantic import BaseModel

from kernelagent.sandbox.build.request import BuildRequest, Method
from kernelagent.sandbox.toolchain import Toolchain

INCLUDE = Path(__file__).with_name("include")
HEADER = "precompiled.h"
LIBRARY = "library.so"
"""The result's name in the compiler's scratch folder."""


class Job(BaseModel):
    request: BuildRequest
    toolchain: Toolchain
    capability: str | None
    headers: dict[str, Path] | None
    """The folders of the precompiled headers, by their flags. None asks for a stock build."""


class HeaderJob(BaseModel):
    """Holds no text of a candidate's but flags from a fixed list, since all candidates share the result."""

    flags: tuple[str, ...]
    toolchain: Toolchain


class Compiled(BaseModel):
    method: Method
    reason: str = ""
    """Why the fast path gave way."""
