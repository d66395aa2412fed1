"""What qualification learns of a task, and trials need to know."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import lay_out
from kernelagent.sandbox.harness.values import Inputs, Outputs, leaves
from kernelagent.sandbox.judge.comparison import chunks, count_not_finite, is_exact, is_finite
from kernelagent.sandbox.judge.inputs.sizes import Range
from kernelagent.schema.preparation import Preparation, Value
from kernelagent.schema.profile import Size
from kernelagent.schema.verdict import Truth


@dataclass
class TaskSize:
    """The task at one size at which it is timed. A task without `SIZES` has one, whose size is empty."""

    size: Size
    inputs: list[Value]
    returned: list[Value]
    outputs: Outputs
    """On the meta device."""
    input_bytes: int = 0
    output_bytes: int = 0
    needed_bytes: int = 0
    """Of the device, to judge it."""
    tight: bool = False
    eager_ms: float = 0


@dataclass
class Unlisted:
    """The sizes between the listed ones."""

    range: Range
    vetted: list[Size] = field(default_factory=list)
    """Those on which the reference was seen to work."""
    failing: list[Size] = field(default_factory=list)
    cautious: bool = False
    """Some size may take the judge down, so only the vetted ones are used."""


@dataclass
class QualifiedTask:
    preparation: Preparation = field(default_factory=Preparation)
    task_sizes: list[TaskSize] = field(default_factory=list)
    """In the order of `SIZES`."""
    unlisted: Unlisted | None = None
    shapes_vary: bool = False
    """From draw to draw, at one size."""
    truths: list[Truth] = field(default_factory=list)
    has_infinities: bool = False
    """The task's own output is not all finite, as with masked scores."""
    weight_bytes: int = 0
    untimed_bytes: int = 0
    """The inputs and outputs of the largest call that is checked and not timed."""

    @property
    def tight(self) -> bool:
        return any(task_size.tight for task_size in self.task_sizes)

    @property
    def task_bytes(self) -> int:
        calls = [task_size.input_bytes + task_size.output_bytes for task_size in self.task_sizes]
        return max(self.untimed_bytes, *calls) + self.weight_bytes

    def note_sizes(self, task_size: TaskSize, inputs: Inputs, outputs: Outputs) -> None:
        input_bytes = lay_out(inputs.tensors)[1]
        self.shapes_vary |= task_size.input_bytes not in (0, input_bytes) or not same_shapes(outputs, task_size.outputs)
        task_size.input_bytes = max(task_size.input_bytes, input_bytes)
        task_size.output_bytes = max(task_size.output_bytes, lay_out(outputs.values(), packed=True)[1])

    def note_untimed(self, inputs: Inputs, outputs: Outputs) -> None:
        self.untimed_bytes = max(self.untimed_bytes, call_bytes(inputs, outputs))

    def usable(self, outputs: Outputs, *, masked: bool = False) -> bool:
        """Whether the reference has an answer to hold a candidate to. `masked`: the inputs were masked with -inf."""
        if self.has_infinities:
            return not any(bool(tensor.isnan().any()) for tensor in outputs.values())
        if not masked:
            return all(map(is_finite, outputs.values()))
        floats = [tensor for tensor in outputs.values() if not is_exact(tensor.dtype)]
        if not all(is_finite(t) if t.is_complex() else _is_below_infinity(t) for t in floats):
            return False
        # Where -inf swamps the output, as in a sum, it is no mask.
        return sum(map(count_not_finite, floats)) <= 0.75 * sum(tensor.numel() for tensor in floats)

    def like_listed(self, inputs: Inputs) -> bool:
        """The same arguments as at the listed sizes, apart from their sizes."""
        return _kinds(input_values(inputs)) == _kinds(self.task_sizes[0].inputs)


def call_bytes(inputs: Inputs, outputs: Outputs) -> int:
    return lay_out(inputs.tensors)[1] + lay_out(outputs.values(), packed=True)[1]


def same_shapes(one: Outputs, other: Outputs) -> bool:
    return {name: tensor.shape for name, tensor in one.items()} == {name: t.shape for name, t in other.items()}


def on_meta(outputs: Outputs) -> Outputs:
    return {name: torch.empty_like(tensor, device="meta") for name, tensor in outputs.items()}


def input_values(inputs: Inputs, changing: Collection[str] = ()) -> list[Value]:
    return [_value(name, value, name not in changing) for name, value in leaves(inputs.arguments(), "inputs")]


def tensor_values(tensors: Outputs) -> list[Value]:
    return [_value(name, tensor) for name, tensor in tensors.items()]


def output_values(outputs: Outputs) -> list[Value]:
    """As forward's caller sees them: without the module's state and the gradients."""
    return [value for value in tensor_values(outputs) if value.name.startswith(("output", "input"))]


def _is_below_infinity(tensor: Tensor) -> bool:
    """And holds no NaN."""
    return all(part.float().max() < math.inf for part in chunks(tensor))


def _value(name: str, value: Any, fixed: bool = True) -> Value:
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return Value(name=name, dtype=dtype, shape=list(value.shape), strides=list(value.stride()))
    return Value(name=name, dtype=type(value).__name__, literal=repr(value) if fixed else None)


def _kinds(values: list[Value]) -> list[tuple[str, str, int]]:
    return [(value.name, value.dtype, len(value.shape or [])) for value in values]
