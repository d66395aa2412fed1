"""What the builder and a confined compiler say to each other."""

from pathlib import Path

from pydantic import BaseModel

from kernelagent.sandbox.build.request import BuildRequest, Method
from kernelagent.sandbox.build.toolchain import Toolchain

LIBRARY = "library.so"
"""The result's name in the compiler's scratch folder."""


class Job(BaseModel):
    request: BuildRequest
    toolchain: Toolchain
    capability: str | None


class Compiled(BaseModel):
    method: Method
