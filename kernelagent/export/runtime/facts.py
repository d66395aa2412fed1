"""What the judge verified."""

import math
from typing import NamedTuple

Size = dict[str, int]
"""The keywords of `get_inputs`."""


class Unverified(Exception):
    """Why the reference has to take this call."""


class Layout(NamedTuple):
    """A tensor; or, with no shape, another value, whose `dtype` is its type and whose `literal` is None if any goes."""

    dtype: str
    shape: list[int] | None = None
    strides: list[int] | None = None
    literal: str | None = None


class Formula(NamedTuple):
    """`factor` times the product of the keywords, plus `offset`."""

    keywords: list[str]
    factor: int = 1
    offset: int = 0

    def at(self, size: Size) -> int:
        return self.factor * math.prod(size[keyword] for keyword in self.keywords) + self.offset


class Form(NamedTuple):
    """How a tensor, or else an integer `value`, follows from the size. None stands where no formula fits."""

    shape: list[int | Formula | None] | None = None
    strides: list[int | Formula | None] | None = None
    contiguous: bool = False
    value: int | Formula | None = None


class Verified(NamedTuple):
    device: str
    capabilities: list[str]
    mode: str
    dtype: str | None
    """What the model and its floating inputs were cast to."""
    tolerance: float
    keeps_inputs: bool
    inputs: dict[str, Layout]
    outputs: dict[str, Layout]
    weights: dict[str, Layout]
    spans: dict[str, range]
    """Empty if there is one size only, as are `forms` and `listed`."""
    max_product: int | None
    forms: dict[str, Form]
    listed: list[tuple[Size, dict[str, Layout]]]
    """The inputs and outputs at each size that was timed."""
    sources: dict[str, str]
    """A digest of each class and function that the task's model takes from a package."""
