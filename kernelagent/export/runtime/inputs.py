"""Are these the inputs that were verified?"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.export.runtime.calls import SCALARS, briefly
from kernelagent.export.runtime.facts import Layout, Size, Unverified
from kernelagent.export.runtime.likeness import alike
from kernelagent.export.runtime.program import Program
from kernelagent.export.runtime.sizes import describe_range, example_at, layouts_at, sizes_of
from kernelagent.sandbox.harness.strides import same_strides
from kernelagent.sandbox.harness.values import leaves

ALIGNMENT = 64  # The widest vector load, and what PyTorch's allocators give at the least.
_PLAIN_TENSORS = (Tensor, nn.Parameter)


def outline(value: Any) -> object:
    """All that `verified_layouts` looks at. It is quick to take, so that a call like another needs no second look."""
    kind = type(value)
    if kind in _PLAIN_TENSORS:
        try:
            dtype = value.dtype
            conjugated = dtype.is_complex and value.is_conj()
            return value.shape, value.stride(), dtype, value.device, value.data_ptr() % ALIGNMENT, conjugated
        except RuntimeError:  # Sparse, nested, or inside vmap.
            return None
    if kind in SCALARS:
        return kind, value
    if isinstance(value, Tensor):
        return None
    found = list(leaves(value, ""))
    if found and found[0][1] is value:
        return kind, repr(value), repr(getattr(value, "__dict__", None))
    return tuple((name, outline(leaf)) for name, leaf in found)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value, "") if isinstance(leaf, Tensor)]


def require_twins(program: Program, args: tuple[Any, ...]) -> None:
    """Where the task passes one tensor twice, as to self-attention, a candidate may read it only once."""
    for name, first in _twins(program):
        given = dict(leaves(args, "inputs"))
        if given.get(name) is not given.get(first):
            raise Unverified(f"{name} is not the same tensor as {first}, as it is in get_inputs")


@functools.cache
def _twins(program: Program) -> list[tuple[str, str]]:
    layouts = [layout for layout in program.verified.inputs.values() if layout.shape is not None]
    example = example_at(program, {}) if len(layouts) > 1 else {}
    firsts = {id(value): name for name, value in reversed(example.items()) if isinstance(value, Tensor)}
    return [(name, firsts[id(value)]) for name, value in example.items() if firsts.get(id(value), name) != name]


def verified_layouts(program: Program, args: tuple[Any, ...], device: torch.device) -> dict[str, Layout]:
    """Those of the inputs and outputs of this call, which must be one that was verified."""
    verified, given = program.verified, dict(leaves(args, "inputs"))
    if given.keys() != verified.inputs.keys():
        raise Unverified(f"it was given {', '.join(given) or 'no inputs'}, not {', '.join(verified.inputs) or 'none'}")
    if device.type != verified.device:
        raise Unverified(f"the device is {device}, not {verified.device}")
    if device.type == "cuda":
        capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
        if capability not in verified.capabilities:
            raise Unverified(f"the GPU has compute capability {capability}, not {' or '.join(verified.capabilities)}")
    return _layouts_in_range(program, given, device)


def _layouts_in_range(program: Program, given: dict[str, Any], device: torch.device) -> dict[str, Layout]:
    verified, objection = program.verified, None
    for size, layouts in verified.listed:
        if not _objection(program, given, device, size, layouts):
            return layouts
    for size in sizes_of(verified, given):
        if (computed := layouts_at(program, size)) is None:
            objection = "its inputs are those of no listed size, and follow no formula"
        elif not (objection := _objection(program, given, device, size, computed)):
            return computed
    varying = ", ".join(f"{name} {_extent(value)}" for name, value in given.items() if name in verified.forms)
    raise Unverified(objection or f"{varying}, which is outside the verified range ({describe_range(verified)})")


def _extent(value: Any) -> str:
    return f"has shape {list(value.shape)}" if type(value) in _PLAIN_TENSORS else f"is {briefly(value)}"


def _objection(
    program: Program, given: dict[str, Any], device: torch.device, size: Size, layouts: dict[str, Layout]
) -> str | None:
    for name, value in given.items():
        layout = layouts[name]
        if layout.shape is None:
            if not _is_verified_value(program, size, name, value, layout):
                return f"{name} is {briefly(value)}, not {layout.literal or layout.dtype}"
        elif objection := _difference(value, layout, device):
            return f"{name} {objection}"
        elif not _is_aligned(program, size, name, value):
            return f"{name} is not aligned to {ALIGNMENT} bytes"
    return None


def _is_verified_value(program: Program, size: Size, name: str, value: Any, layout: Layout) -> bool:
    if type(value).__name__ != layout.dtype:
        return False
    # An object's repr may hold no more than its address.
    return layout.literal in (None, repr(value)) or (
        type(value) not in SCALARS and alike(value, example_at(program, size).get(name))
    )


def _is_aligned(program: Program, size: Size, name: str, tensor: Tensor) -> bool:
    """Or misaligned as the task's own input is, unless a cast has moved that."""
    offset = tensor.data_ptr() % ALIGNMENT
    own = example_at(program, size).get(name) if offset else None
    is_as_drawn = isinstance(own, Tensor) and own.dtype == tensor.dtype
    return offset == (own.storage_offset() * own.itemsize % ALIGNMENT if own is not None and is_as_drawn else 0)


def _difference(value: Any, layout: Layout, device: torch.device) -> str | None:
    if type(value) not in _PLAIN_TENSORS or outline(value) is None or value.is_conj():
        return "is not a plain tensor"
    if value.device != device:
        return f"is on {value.device}, not {device}"
    if layout.strides is not None and list(value.shape) == layout.shape:
        strides = list(value.stride())
        if not same_strides(layout.shape, strides, layout.strides):
            return f"has strides {strides}, not {layout.strides}"
    return tensor_difference(value, layout)


def tensor_difference(tensor: Tensor, layout: Layout) -> str | None:
    if list(tensor.shape) != layout.shape:
        return f"has shape {list(tensor.shape)}, not {layout.shape}"
    if str(tensor.dtype) != f"torch.{layout.dtype}":
        return f"is {tensor.dtype}, not torch.{layout.dtype}"
    return None
