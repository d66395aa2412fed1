"""Which weights may training take out of the range that they start in? Scales and gates: below 0, to 0, or above 1."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from kernelagent.sandbox.harness.weights import gather

_LEAST_FRACTION = 0.05
"""A layer scale starts lower, and stays small."""


@dataclass
class Scales:
    sizes: dict[str, int]
    """The number of elements of each."""
    offsets: set[str]
    """Those that start at zero, and may be added to 1."""
    fractions: set[str]
    """Those that start at one value below 1, such as a PReLU's slopes."""
    admitted: dict[str, list[str]] = field(default_factory=dict)
    """By kind of weights, those with which the reference was seen to work."""

    @classmethod
    def found_in(cls, one: nn.Module, other: nn.Module) -> "Scales":
        """The two are made under different seeds, and are still at their initial values."""
        parameters, others = dict(one.named_parameters()), gather(other)[0]
        # Tied weights are named once.
        tensors = {name: tensor for name, tensor in [*parameters.items(), *one.named_buffers()] if name in others}
        scales = cls({}, set(), set())
        for name, tensor in tensors.items():
            last = name.rpartition(".")[2]
            if not tensor.is_floating_point() or tensor.itemsize == 1 or not tensor.numel() or "bias" in last:
                continue
            ends = [float(end) for each in (tensor, others[name]) for end in each.aminmax()]
            low, high, is_vector = min(ends), max(ends), tensor.numel() == max(tensor.shape, default=1)
            if name in parameters:
                is_scale = is_vector or low > 0 or high < 0
            else:  # Such as a frozen norm's.
                is_scale = low == high == 1 and is_vector and tensor.numel() > 1 and "var" not in last
            if is_scale:
                scales.sizes[name] = tensor.numel()
                scales.offsets |= {name} if low == high == 0 else set()
                scales.fractions |= {name} if _LEAST_FRACTION <= low == high < 1 else set()
        return scales

    def of(self, kind: str) -> list[str]:
        if kind == "large_weights":
            return sorted(self.fractions)
        return [name for name, size in self.sizes.items() if kind == "negative_weights" or size > 3]

    @property
    def lone(self) -> dict[str, list[str]]:
        """By kind of weights. A single number has one value at a time, so each kind takes an instance of its own."""
        found = {kind: [name for name in names if self.sizes[name] == 1] for kind, names in self.admitted.items()}
        return {kind: names for kind, names in found.items() if names}

    def lone_values(self, model: nn.Module, change: str | float) -> dict[str, Tensor]:
        """`change` is a kind of weights, or a factor for all of them."""
        values = {name: model.get_parameter(name).data for names in self.lone.values() for name in names}
        if not isinstance(change, str):
            return {name: change * value for name, value in values.items()}
        return {x: 1 + values[x] if change == "large_weights" else -values[x] for x in self.lone.get(change, [])}

    def vary(self, model: nn.Module) -> None:
        """A quarter change sign, so that a sum of them stays clear of zero. A sixteenth each become zero and pass 1."""
        stored = gather(model)[0]
        for name, size in self.sizes.items():
            kinds = {kind for kind, names in self.admitted.items() if name in names}
            if size == 1 or not kinds:
                continue
            tensor = stored[name]
            # A zero at either end would hide a dropped tail.
            inner = torch.randperm(size - 2, device=tensor.device) + 1 if size > 3 else tensor.new_ones(1).long()
            flat, zeros = tensor.flatten().clone(), max(1, size // 16) if size > 3 else 0
            if "large_weights" in kinds:  # Last in this order, or in a short one at an end, where the others are not.
                flat[inner[-zeros:] if size > 4 else 0] += 1
            if "negative_weights" in kinds:
                some = inner[zeros:][: max(1, size // 4)]
                flat[some] = -1.25 - flat[some].abs() if name in self.offsets else -flat[some]
            if "zero_weights" in kinds:
                flat[inner[:zeros]] = 0
            tensor.copy_(flat.view(tensor.shape))
