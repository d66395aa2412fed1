"""What the main process, the warm interpreter and a supervisor say to each other."""

from pathlib import Path

from pydantic import BaseModel

from kernelagent.sandbox.isolation.confinement.policy import Policy

PAUSE, RESUME = b"p", b"r"


class Ready(BaseModel):
    error: str | None = None


class Spawn(BaseModel):
    """Followed by three sockets: the supervisor's control, its pause_line, and the child's channel."""

    entry: str
    """`module:function`, called with the child's channel."""
    policy: Policy
    confinement_required: bool
    preload: list[str] = []
    """Modules for the warm interpreter to import first."""


class Started(BaseModel):
    pid: int
    scratch: Path


class Ended(BaseModel):
    cause: str
    """Completes "The process ..."."""
    output: str
    """The end of what it printed."""
