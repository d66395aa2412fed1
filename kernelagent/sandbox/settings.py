"""The terms on which candidates are judged."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

Precision = Literal["strict", "reduced"]
Mode = Literal["eval", "train"]
Baseline = Literal["both", "eager"]


class JudgeSettings(BaseModel):
    """Stored with a run. Whether to run unconfined is not among them: a stored run must not be able to ask for that."""

    precision: Precision = "strict"
    """`strict`: as accurate as the reference. `reduced`: TF32, float16 and bfloat16 arithmetic is allowed inside."""
    mode: Mode = "eval"
    """The module's mode. Forward only, under `no_grad`."""
    baseline: Baseline = "both"
    """`eager` leaves out `torch.compile`."""
    timeout: float = Field(default=60, gt=0, le=86_400)
    """Seconds for one candidate's running. Building and queueing don't count."""


def cache_folder() -> Path:
    """Where builds are kept between runs. Deleting it loses nothing but time."""
    if folder := os.environ.get("KERNELAGENT_CACHE"):
        return Path(folder).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "kernelagent"
