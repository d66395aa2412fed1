"""What a prompt is made from."""

from typing import Literal

from pydantic import BaseModel

from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.profile import Trace
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict

Goal = Literal["first", "repair", "improve"]


class Tried(BaseModel):
    id: str
    code: str | None
    verdict: Verdict
    parent: str | None = None
    """The attempt that it set out to repair, improve or tune."""
    tuned: str | None = None
    """For a variant from a sweep, the constants that differ from its parent's, such as `BLOCK=512`."""
    given: bool = False
    """The user brought it."""
    blocked: bool = False
    """The server's content filter left its reply without code."""
    trace: Trace | None = None


class Brief(BaseModel):
    """All that a prompt may tell."""

    task: Task
    settings: JudgeSettings
    machine: Machine
    preparation: Preparation
    earlier: list[Tried]
    parent: Tried | None
    """The attempt to improve if it is correct, and to repair if not."""
    partner: Tried | None = None
    """A correct attempt of another design, to take kernels from."""
    best: str | None = None
    """The id of the fastest correct attempt so far."""
    direction: int = 0
    """Tells apart requests that would otherwise be alike, so that they lead to distinct ideas. 0 is the likeliest."""
    trace: Trace | None = None
    """The reference's kernels."""
    hints: list[str] = []
    templates: dict[str, str] = {}
    """The user's own, by name."""
    language: str | None = None
    """As `--language` names it."""
