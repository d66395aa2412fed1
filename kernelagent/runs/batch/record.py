"""A batch as data."""

import math
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from kernelagent.runs.record import Budget, Terms
from kernelagent.schema.task import inside

BatchStop = Literal["done", "cost", "minutes", "waiting"]


class Limits(Budget):
    """A batch's budgets. `attempts` and `variants` are for each task; `max_cost` and `max_minutes`, for all."""

    task_cost: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    task_minutes: float | None = Field(default=None, gt=0, le=1e6)
    max_requests: int = Field(default=16, ge=1, le=512)
    """Under way at once."""
    samples: int = Field(default=1, ge=1, le=1000)
    """Independent searches of each task. Each is an entry, with a task's budgets."""

    @property
    def per_task(self) -> Budget:
        return Budget(
            attempts=self.attempts, variants=self.variants, max_cost=self.task_cost, max_minutes=self.task_minutes
        )

    def spent(self, cost: float, seconds: float) -> Literal["cost", "minutes"] | None:
        """The total that these have used up, if any."""
        if self.max_cost and cost >= self.max_cost:
            return "cost"
        return "minutes" if self.max_minutes and seconds >= 60 * self.max_minutes else None


class Entry(BaseModel):
    """One task of a batch."""

    number: int = Field(ge=1)
    name: str
    """Such as `level1/19_ReLU.py`, or `level1/19_ReLU.py#2` for a sample."""
    error: str | None = None
    refused: bool = False
    """The error lies in the task, not in the endpoint or the machine."""
    time_ms: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """What a whole workload spends in its calls under the best baseline."""
    attempts: int = Field(default=0, ge=0)
    """The replies that it has been allotted so far, if the tasks share them."""

    @field_validator("name")
    @classmethod
    def _stays_inside(cls, name: str) -> str:
        return inside(name)

    @property
    def key(self) -> str:
        """Its name on the disk. The number keeps tasks apart, and the rest is for people."""
        return f"{self.number:03}-{re.sub(r'[^A-Za-z0-9_]+', '_', Path(self.name).stem)[:60]}"


class Manifest(Terms):
    """`batch.json`."""

    kind: Literal["cuda", "cpu"]
    """What the candidates are written for."""
    limits: Limits
    dry_run: bool = False
    stop: BatchStop | None = None
    """None: it is under way, or was cut short."""
    tasks: list[Entry] = Field(min_length=1)

    @property
    def shares_replies(self) -> bool:
        """Then `limits.attempts` is the total for all tasks."""
        return any(entry.time_ms is not None for entry in self.tasks)

    def is_searched(self, entry: Entry) -> bool:
        """If not, it is at most qualified."""
        return not self.dry_run and (entry.attempts > 0 or not self.shares_replies)

    def budget_of(self, entry: Entry) -> Budget:
        """Variants come with the shared replies, or the first round's code would get them all."""
        budget = self.limits.per_task
        if not self.shares_replies:
            return budget
        variants = math.ceil(budget.variants * min(1, entry.attempts * len(self.tasks) / budget.attempts))
        return budget.model_copy(update={"attempts": max(1, entry.attempts), "variants": variants, "at_once": True})


class Batch(BaseModel):
    """Its runs are read one at a time, so that memory does not grow with their number."""

    folder: Path
    manifest: Manifest

    @property
    def header(self) -> Manifest:
        """For code that takes a run or a batch: both have their `Terms` and `stop` here."""
        return self.manifest
