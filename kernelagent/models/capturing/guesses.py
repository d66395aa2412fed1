"""What might an argument of a module's constructor have been? The likeliest comes first."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.models.capturing.constructor_calls import remembered
from kernelagent.models.capturing.likeness import attributes, weights

_KINDS = {
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "list": tuple,
    "List": tuple,
    "type": type,
    "Type": type,
}
_SCALARS = (type(None), int, float, str)
_MAX_EACH = 24


class Guesses:
    def __init__(self, module: nn.Module, parents: list[nn.Module]) -> None:
        self._module = module
        self._holders = [*module.modules(), *parents]
        self._values = [value for holder in self._holders for value in attributes(holder).values()]

    def of(self, parameter: inspect.Parameter) -> list[Any]:
        default = [] if parameter.default is parameter.empty else [parameter.default]
        if default and parameter.name in ("device", "dtype") and parameter.name not in vars(self._module):
            return default
        kind = _kind(parameter)
        own = self._named(parameter.name, kind, self._holders[:1])
        others = self._named(parameter.name, kind, self._holders[1:])
        given = [value for name, value in remembered(self._module).items() if name == parameter.name]
        numbers = [value for value in given if isinstance(value, int | float)]
        likely = [*own, *numbers, *default, *others, *self._of_kind(kind), *([None] if default else [])]
        return _distinct([*likely, *given])  # Last, or a config that the module does not need would be published.

    def _named(self, name: str, kind: type | None, holders: list[nn.Module]) -> Iterator[Any]:
        for holder in holders:
            held = attributes(holder) | holder._parameters | holder._buffers | holder._modules
            for value in (held[key] for key in (name, f"_{name}") if key in held):
                if kind is bool and (value is None or isinstance(value, Tensor | nn.Module)):
                    yield value is not None
                elif isinstance(value, nn.Module):
                    yield from [type(value)] if kind is type else [value] if kind in (None, nn.Module) else []
                elif not isinstance(value, Tensor) and not inspect.ismethod(value):
                    yield value

    def _of_kind(self, kind: type | None) -> list[Any]:
        sizes, inner = self._sizes(), list(self._module.modules())[1:]
        ratios = [large / small for large in sizes for small in sizes if large > small > 1]
        names = [type(module).__name__.lower() for module in inner]  # As in activation="relu".
        # A network of stages is made from the class of its blocks, and from how many each stage has.
        stages = [each for each in self._module.children() if isinstance(each, nn.Sequential | nn.ModuleList)]
        stages = [each for each in stages if len(each) and len(set(map(type, each))) == 1]
        blocks, depths = [each[0] for each in stages], [[len(each) for each in stages]] * bool(stages)
        pools: dict[type, list[Any]] = {
            int: _distinct([*sizes, *(int(ratio) for ratio in ratios if ratio.is_integer()), 1, 0]),
            # Empty ones first, or whatever a parent holds would pass for a config that is not needed, and be published.
            object: [None, {}, *filter(_is_config, self._values)],
            nn.Module: list(self._module.children()),
            float: [*(value for value in self._values if type(value) is float), *ratios, 1.0, 0.0],
            bool: [True, False],
            tuple: [*(x for x in self._values if isinstance(x, tuple | list) and not _holds_tensors(x)), *depths],
            str: [*(value for value in self._values if type(value) is str), *names],
            type: [*filter(inspect.isroutine, self._values), *map(type, [*blocks, *inner])],
        }
        kinds = [kind] if kind in pools else list(pools)
        found = [value for each in kinds for value in _distinct(pools[each])[:_MAX_EACH]]
        return [value for value in found if not inspect.ismethod(value)]

    def _sizes(self) -> list[int]:
        inner = list(self._module.modules())
        values = [value for module in inner for value in attributes(module).values()]
        values += [item for value in values if isinstance(value, tuple | list) for item in value]
        values += [size for tensor in weights(self._module).values() for size in tensor.shape]
        values += [len(module._modules) for module in inner if isinstance(module, nn.ModuleList | nn.Sequential)]
        return _distinct([value for value in values if type(value) is int])[:_MAX_EACH]


def _kind(parameter: inspect.Parameter) -> type | None:
    """`type` stands for any function or class, and `object` for a config. None: it could be anything."""
    default = parameter.default
    if default is not parameter.empty and default is not None:
        if isinstance(default, nn.Module):
            return nn.Module
        if type(default) is int and "ratio" in parameter.name:
            return float
        return type if callable(default) else tuple if isinstance(default, list) else type(default)
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    if re.search("config|cfg|^args$|params$", f"{parameter.name}", re.IGNORECASE) or "Config" in annotation:
        return object
    return _KINDS.get(annotation) or (type if re.fullmatch("block(_?(class|cls|fn|type))?", parameter.name) else None)


def is_setting(value: Any) -> bool:
    return isinstance(value, _SCALARS) or _is_config(value)


def _is_config(value: Any) -> bool:
    if isinstance(value, Tensor | nn.Module | torch.dtype) or callable(value):
        return False
    return isinstance(value, dict) or hasattr(value, "__dict__") or hasattr(value, "_fields")


def _holds_tensors(values: tuple[Any, ...] | list[Any]) -> bool:
    return not all(isinstance(value, (*_SCALARS, tuple, list)) for value in values)


def _distinct(values: list[Any]) -> list[Any]:
    keyed = {
        (type(value), repr(value) if isinstance(value, (*_SCALARS, tuple)) else id(value)): value for value in values
    }
    return list(keyed.values())
