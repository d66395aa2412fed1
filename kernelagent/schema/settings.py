"""The terms on which candidates are judged."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from kernelagent.schema.baselines import Level

Precision = Literal["strict", "reduced"]
Mode = Literal["eval", "train"]
Dtype = Literal["float32", "float16", "bfloat16"]


class JudgeSettings(BaseModel):
    """Stored with a run. Whether to run unconfined is not among them: a stored run must not be able to ask for that."""

    precision: Precision = "strict"
    """`strict`: as accurate as the reference. `reduced`: TF32, float16 and bfloat16 arithmetic is allowed inside."""
    mode: Mode = "eval"
    """The module's mode."""
    backward: bool = False
    """The step is a forward and a backward pass, in train mode. Otherwise it is a forward pass under `no_grad`."""
    baseline: Level = "both"
    """`both` leaves out the baselines that take minutes to compile, and `eager` all that are compiled."""
    frozen_weights: bool = False
    """A drop-in may keep packed or folded weights, and the compiled baselines get Inductor's freezing."""
    timeout: float = Field(default=60, gt=0, le=86_400)
    """Seconds for one candidate's running. Building and queueing don't count."""
    dtype: Dtype | None = None
    """The model and its floating inputs are cast to it. None leaves them as the task makes them."""

    @model_validator(mode="after")
    def _train_for_backward(self) -> Self:
        self.mode = "train" if self.backward else self.mode
        return self


class UserData(BaseModel):
    """The user's own tensors, for further checks. They are never stored with a run, nor told to the LLM."""

    weights: Path | None = None
    """A safetensors file, or a checkpoint that loads with `weights_only`."""
    prefix: str = ""
    """What the keys of the task's weights start with in that file, such as `model.layers.0.mlp.`."""
    inputs: Path | None = None


def cache_folder() -> Path:
    """Where builds are kept between runs. Deleting it loses nothing but time."""
    if folder := os.environ.get("KERNELAGENT_CACHE"):
        return Path(folder).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "kernelagent"
