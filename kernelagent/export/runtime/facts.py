"""What the judge verified."""

from collections.abc import Callable
from typing import Any, NamedTuple

Size = dict[str, int]
"""The keywords of `get_inputs`."""


class Unverified(Exception):
    """Why the reference has to take this call."""


class Layout(NamedTuple):
    """A tensor; or, with no shape, another `value`. `...` stands for any value."""

    dtype: Any = None
    shape: Any = None
    strides: Any = None
    value: Any = ...


class Verified(NamedTuple):
    operator: str
    device: str
    capabilities: list[tuple[int, ...]]
    mode: str
    dtype: Any  # What the model and its floating inputs were cast to, or None.
    autocast: Any  # The dtype of the autocast that it was called under, or None.
    tolerance: float
    lacks: list[str]  # Of a drop-in's properties: stream, capture, instances, weights, nan, function.
    replays: bool  # The candidate was seen to work in a CUDA graph.
    written_inputs: list[str]
    written: list[str]  # The module's own tensors that a call writes to: a cache, running statistics.
    gradients: list[str]  # The inputs and weights whose gradients were verified.
    upstream: list[str]  # The outputs that were given one.
    skipped: list[str]  # The task's SKIP_VARIANTS.
    inputs: dict[str, int | str]  # The rank of each tensor, and the type of anything else.
    outputs: list[str]  # The tensors.
    spans: dict[str, tuple[int, int, int]]  # The lowest and the highest value of each keyword, and the step.
    max_product: int | None
    served: str  # Those two in words.
    sizes: Callable[[dict[str, Any]], list[Size]]  # Those that the inputs' dimensions may come from.
    layouts: Callable[[Size], dict[str, Layout]]  # Of the inputs and outputs that follow a formula.
    listed: list[tuple[Size, dict[str, Layout]]]
    sources: dict[str, tuple[str, dict[str, str]]]  # The digest and the constants of what the task imports.
