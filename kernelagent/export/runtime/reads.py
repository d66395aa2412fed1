"""Which attributes the reference reads. One that it never reads, such as a layer's index, may differ."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kernelagent.export.runtime.attributes import changed_between, summaries
from kernelagent.export.runtime.inputs import tensors_in
from kernelagent.export.runtime.program import Program
from kernelagent.export.runtime.roles import verified_model

Fields = dict[tuple[str, str], set[str] | None]
"""By a submodule's name and an attribute's: the fields that were read of it, or None if it was read as a whole."""


class Reads(NamedTuple):
    fields: Fields
    caches: list[tuple[str, str]]
    """What the reference writes, and so works out from the rest. They are left out of `fields`."""


def read_at_listed_sizes(program: Program) -> Reads | None:
    """None if the reference can't run on the meta device."""
    dtype = program.verified.dtype and getattr(torch, program.verified.dtype)
    examples = [program.example(**size) for size in [size for size, _ in program.verified.listed] or [{}]]
    if any(example is None for example in examples):
        return None
    return _read(program, lambda: verified_model(program), examples, dtype)


def read_in_call(program: Program, model: nn.Module, inputs: tuple[Any, ...]) -> Reads | None:
    """By a copy of the model, since one that has had a call may have kept what it read."""
    return _read(program, lambda: copy.deepcopy(model), [inputs], None)


def _read(program: Program, make: Callable[[], nn.Module], calls: list[Any], dtype: Any) -> Reads | None:
    reads: Fields = {}
    meta = torch.device("meta")
    try:
        before = summaries(model := make())
        for name, module in list(model.to(meta).named_modules()):
            vars(module).update({key: x.to(meta) for key, x in vars(module).items() if isinstance(x, Tensor)})
            module.__class__ = _spy_on(type(module), name, reads)
        with program.as_judged(meta), meta, torch.no_grad():
            for inputs in calls:
                model(*copy.deepcopy(inputs, {id(x): _on_meta(x, dtype) for x in tensors_in(inputs)}))
    except Exception:  # noqa: BLE001 - the task's own code, on a device that it was not written for
        return None
    # A number in place of None is no cache: it may be a default, which users override.
    after = summaries(model)
    caches = [k for k in changed_between(before, after) if before.get(k) != "None" or not isinstance(after.get(k), str)]
    return Reads({key: fields for key, fields in reads.items() if key not in caches}, caches)


def _on_meta(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def _spy_on(kind: type[nn.Module], module_name: str, reads: Fields) -> type[nn.Module]:
    def __getattribute__(self: nn.Module, name: str) -> Any:
        fields = reads.setdefault((module_name, name), None)
        value = kind.__getattribute__(self, name)
        if callable(value) or inspect.ismodule(value) or isinstance(value, Tensor | dict | list | tuple | str | int):
            return value
        if not hasattr(value, "__dict__"):
            return value
        fields = reads[module_name, name] = set() if fields is None else fields
        return _Onlooker(value, fields)

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__})


class _Onlooker:
    """Stands for a config object, and refuses any other use than the reading of a field."""

    def __init__(self, target: object, fields: set[str]) -> None:
        self.seen = target, fields

    def __getattribute__(self, name: str) -> Any:
        target, fields = object.__getattribute__(self, "seen")
        fields.add(name)
        return getattr(target, name)

    def _refuse(self, *_: Any) -> Any:
        raise TypeError("it is used as a whole")

    __bool__ = __eq__ = __ne__ = __str__ = _refuse
