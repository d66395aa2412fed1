"""Where does a call write to a cache? That part is held to a scale of its own, and the rest must stay as it was."""

import dataclasses
import math

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import footprint
from kernelagent.sandbox.harness.protocol import Terms
from kernelagent.sandbox.harness.values import Inputs, Outputs


def focused(inputs: Inputs, truth: Outputs, terms: Terms) -> Inputs:
    """With `parts` for the tensors of which less than half is written."""
    parts = {}
    for index, name in terms.written(len(inputs.tensors)).items():
        before = inputs.tensors[index]
        if before.dim() and truth[name].shape == footprint(before).shape:
            changed = _shaped(_changed(truth[name], before), before)
            axes = [_touched(changed, axis) for axis in range(before.dim())]
            if 0 < math.prod(map(len, axes)) < before.numel() / 2:
                parts[name] = index, torch.meshgrid(*axes, indexing="ij")
    return dataclasses.replace(inputs, parts=parts)


def cropped(outputs: Outputs, inputs: Inputs) -> Outputs:
    parts = inputs.parts.items()
    return outputs | {name: _shaped(outputs[name], inputs.tensors[index])[part] for name, (index, part) in parts}


def stray_write(actual: Outputs, inputs: Inputs) -> str | None:
    for name, (index, part) in inputs.parts.items():
        before = inputs.tensors[index]
        changed = _changed(actual[name], before)
        _shaped(changed, before)[part] = changed.new_zeros(())
        if count := int(changed.sum()):
            first = "".join(f", the first at {place}" for place in _shaped(changed, before).nonzero()[:1].tolist())
            return (
                f"{name} has changed in {count:,} places that the reference leaves alone{first}. {extent(name, inputs)}"
            )
    return None


def extent(name: str, inputs: Inputs) -> str:
    if name not in inputs.parts:
        return ""
    spans = ", ".join(f"{int(axis.min())}:{int(axis.max()) + 1}" for axis in inputs.parts[name][1])
    return f"The reference writes within [{spans}]."


def _touched(changed: Tensor, axis: int) -> Tensor:
    """The indices along this axis; all of them if it is most, since a new value may equal the old one by chance."""
    touched = changed.movedim(axis, 0)[..., None].flatten(1).any(1)
    return (touched | (2 * touched.sum() > len(touched))).nonzero()[:, 0]


def _changed(after: Tensor, before: Tensor) -> Tensor:
    return (after != footprint(before)) & ~(after.isnan() & footprint(before).isnan())


def _shaped(flat: Tensor, like: Tensor) -> Tensor:
    return flat.as_strided(like.shape, like.stride())
