"""Is this a call that was verified? `torch.compile` follows `layouts_of`, and turns its tests into its own guards."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.export.runtime.facts import Layout, Size, Verified
from kernelagent.export.runtime.likeness import alike
from kernelagent.export.runtime.reference import Reference
from kernelagent.export.runtime.trees import SCALARS, flat

ALIGNMENT = 64  # The widest vector load, and what PyTorch's allocators give at the least.
REALIGN = "for weight in model.parameters(): weight.data = weight.data.clone()"
PLAIN = (Tensor, nn.Parameter)
_TYPES: dict[str, Any] = {"int": (int, torch.SymInt), "float": float, "bool": bool, "str": str, "NoneType": type(None)}


def outline(value: Any) -> object:
    """All that the guard looks at. It is quick to take, so that a call like another needs no second look."""
    kind = type(value)
    if kind in PLAIN:
        try:
            return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % ALIGNMENT, value.is_conj()
        except RuntimeError:  # Sparse, nested, or inside vmap.
            return None
    if kind is tuple or kind is list:
        return tuple(map(outline, value))
    if kind in SCALARS or isinstance(value, Tensor):
        return kind, value if kind in SCALARS else None
    if "" in (leaves := flat(value, "")):
        return kind, repr(value), repr(getattr(value, "__dict__", None))
    return tuple((name, outline(leaf)) for name, leaf in leaves.items())


def is_plain(tensor: Any, traced: bool) -> bool:
    if not isinstance(tensor, Tensor):
        return False
    if not traced:
        return type(tensor) in PLAIN and outline(tensor) is not None and not tensor.is_conj()
    is_traced = type(tensor) in PLAIN or type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")
    return is_traced and tensor.layout == torch.strided and not tensor.is_nested


def layouts_at(verified: Verified, size: Size) -> dict[str, Layout]:
    layouts = verified.layouts(size)
    if len(layouts) < len(verified.inputs) + len(verified.outputs):
        for listed, known in verified.listed:
            if all(listed[keyword] == size[keyword] for keyword in size):
                return known
    return layouts


def layouts_of(
    reference: Reference, given: dict[str, Any], device: torch.device, traced: bool
) -> tuple[Size, dict[str, Layout]] | str:
    """The size of a call with these inputs, and the layouts of its inputs and outputs; or else why it is not served."""
    verified = reference.verified
    if len(given) != len(verified.inputs) or not all(name in given for name in verified.inputs):
        return "its inputs are not nested as the verified ones"
    if device.type != verified.device:
        return f"the device is {device.type}, not {verified.device}"
    for name, rank in verified.inputs.items():
        if isinstance(rank, str) and not _is_of_type(given[name], rank):
            return f"{name} is not of type {rank}"
        if isinstance(rank, int) and not (is_plain(given[name], traced) and given[name].dim() == rank):
            return f"{name} is not a plain tensor of rank {rank}"
    reason = None
    for size in verified.sizes(given):
        if _in_range(verified, size):
            layouts = layouts_at(verified, size)
            own = {} if traced else flat(reference.example(**size), "inputs")
            if (found := _difference(verified, given, layouts, own, device, traced)) is None:
                return size, layouts
            reason = reason or found
    return reason or f"its size is outside the verified range ({verified.served})"


def _is_of_type(value: Any, name: str) -> bool:
    if name in _TYPES:
        return isinstance(value, _TYPES[name]) and (name == "bool" or not isinstance(value, bool))
    return type(value).__name__ == name


def _in_range(verified: Verified, size: Size) -> bool:
    for keyword, (low, high, step) in verified.spans.items():
        if size[keyword] < low or size[keyword] > high or (step > 1 and (size[keyword] - low) % step != 0):
            return False
    return verified.max_product is None or math.prod(list(size.values())) <= verified.max_product


def _difference(
    verified: Verified, given: dict[str, Any], layouts: dict[str, Layout], own: Any, device: Any, traced: bool
) -> str | None:
    """`own` are the task's inputs at this size, which stand in where no formula fits."""
    for name, value in given.items():
        if name not in layouts and name not in own:
            return f"{name} follows no formula, and this size is not listed"
        if not isinstance(value, Tensor):
            wanted = layouts[name].value if name in layouts else own[name]
            if not (wanted is ... or (value == wanted if name in layouts else alike(value, wanted))):
                return f"{name} is not the verified value"
            continue
        drawn = own.get(name)
        dtype, shape, strides, _ = layouts[name] if name in layouts else _as_drawn(drawn, verified)
        if value.dtype != dtype or value.device != device:
            return f"{name} is {value.dtype} on {value.device}, not {dtype} on {device}"
        if any(value.shape[axis] != n for axis, n in enumerate(shape)):
            return f"{name} has a shape that was not verified"
        if any(value.stride(axis) != stride and shape[axis] > 1 for axis, stride in enumerate(strides)):
            return f"{name} has strides that were not verified"
        if not traced and value.data_ptr() % ALIGNMENT != _offset(drawn, dtype) and value.data_ptr() % ALIGNMENT:
            return f"{name} is not aligned to {ALIGNMENT} bytes"
    return None


def _as_drawn(drawn: Any, verified: Verified) -> Layout:
    dtype = verified.dtype if verified.dtype and drawn.is_floating_point() else drawn.dtype
    return Layout(dtype, drawn.shape, drawn.stride())


def _offset(drawn: Any, dtype: torch.dtype) -> int:
    """The task's own input may be misaligned, unless a cast has moved it."""
    return drawn.storage_offset() * drawn.itemsize % ALIGNMENT if drawn is not None and drawn.dtype == dtype else 0
