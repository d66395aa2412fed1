"""Which weights start with one sign, and may have either after training? Scales and gates. Some are given zeros too."""

from dataclasses import dataclass, field

import torch
from torch import nn

from kernelagent.sandbox.harness.weights import gather


@dataclass
class Scales:
    sizes: dict[str, int]
    """The number of elements of each."""
    offsets: set[str]
    """Those that start at zero, and may be added to 1."""
    admitted: dict[str, list[str]] = field(default_factory=dict)
    """By kind of weights, those with which the reference was seen to work."""

    @classmethod
    def found_in(cls, one: nn.Module, other: nn.Module) -> "Scales":
        """The two are made under different seeds, and are still at their initial values."""
        parameters, others = dict(one.named_parameters()), gather(other)[0]
        # Tied weights are named once.
        tensors = {name: tensor for name, tensor in [*parameters.items(), *one.named_buffers()] if name in others}
        scales = cls({}, set())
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
        return scales

    def of(self, kind: str) -> list[str]:
        return [name for name, size in self.sizes.items() if kind == "negative_weights" or size > 3]

    @property
    def lone(self) -> list[str]:
        """A single number has one sign at a time, so the other takes an instance of its own."""
        return [name for name in self.admitted.get("negative_weights", []) if self.sizes[name] == 1]

    def vary(self, model: nn.Module) -> None:
        """A quarter change sign, so that a sum of them stays clear of zero. A sixteenth become zero."""
        stored = gather(model)[0]
        for name, size in self.sizes.items():
            negated, zeroed = (name in self.admitted.get(kind, []) for kind in ("negative_weights", "zero_weights"))
            if size == 1 or not (negated or zeroed):
                continue
            tensor = stored[name]
            # A zero at either end would hide a dropped tail.
            inner = torch.randperm(size - 2, device=tensor.device) + 1 if size > 3 else tensor.new_ones(1).long()
            flat, zeros = tensor.flatten().clone(), max(1, size // 16) if size > 3 else 0
            if negated:
                some = inner[zeros:][: max(1, size // 4)]
                flat[some] = -1.25 - flat[some].abs() if name in self.offsets else -flat[some]
            if zeroed:
                flat[inner[:zeros]] = 0
            tensor.copy_(flat.view(tensor.shape))
