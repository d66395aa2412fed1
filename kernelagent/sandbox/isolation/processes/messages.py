"""What the main process, the warm interpreter and a supervisor say to each other."""

from pathlib import Path

from pydantic import BaseModel

from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.schema.verdict import without_folders

PAUSE, RESUME = b"p", b"r"


class Ready(BaseModel):
    error: str | None = None


class Spawn(BaseModel):
    """Followed by three sockets: the supervisor's control, the one to pause the child, and the child's channel."""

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
    over_limit: bool = False
    """Its supervisor ended it for using too much of something."""
    output: str = ""
    """The end of what it printed."""

    def __str__(self) -> str:
        """The cause, with the last lines that it printed."""
        last = "\n".join(without_folders(line)[:300] for line in self.output.splitlines()[-8:])
        return self.cause + (f". Its last output:\n{last}" if last else "")
