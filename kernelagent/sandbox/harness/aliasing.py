"""Which outputs share memory with another tensor? A caller who writes to one of those changes the other."""

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import footprint
from kernelagent.sandbox.harness.protocol import GRADIENT, Terms
from kernelagent.sandbox.harness.values import Outputs


def aliases(
    outputs: Outputs, inputs: list[Tensor], terms: Terms, weights: list[Tensor], earlier: Outputs
) -> list[tuple[str, str]]:
    """Pairs of an output's name, and in words what it shares memory with. `earlier` is of the call before.

    A gradient may be another, or the upstream one: autograd copies it where that matters.
    """
    others = [
        (f"input tensor {index}", tensor) for index, tensor in enumerate(inputs[: len(inputs) - len(terms.upstream)])
    ]
    others += [("a weight", tensor) for tensor in weights]
    found = set()
    for name, output in outputs.items():
        shared = {what for what, tensor in others if _overlap(output, tensor)}
        # Two calls that return a view of one weight overlap too, which says nothing new.
        if not shared and any(_overlap(output, tensor) for tensor in earlier.values()):
            shared = {"an output of an earlier call"}
        found |= {(name, what) for what in shared}
        others += [] if name.startswith(GRADIENT) else [(name, output)]
    return sorted(found)


def _overlap(one: Tensor, other: Tensor) -> bool:
    """By element, since views such as `y[..., 0]` and `y[..., 1]` interleave."""
    if one.layout != torch.strided or other.layout != torch.strided or not (one.numel() and other.numel()):
        return False
    first, second = sorted((one, other), key=Tensor.data_ptr)
    gap = second.data_ptr() - first.data_ptr()
    if first.device != second.device or gap >= first.untyped_storage().nbytes() or gap >= footprint(first).nbytes:
        return False
    if gap == 0 or first.itemsize != second.itemsize:
        return True
    offset = gap // first.itemsize
    size = max(len(footprint(first)), offset + len(footprint(second)))
    marks = torch.zeros(size, dtype=torch.bool, device=first.device)
    # An expanded axis can be written only once.
    marks.as_strided(
        [n if step else 1 for n, step in zip(first.shape, first.stride(), strict=True)], first.stride()
    ).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), offset).any())
