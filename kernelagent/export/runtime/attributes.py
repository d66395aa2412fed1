"""What a module holds beside its weights and submodules: settings, config objects and caches."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.export.runtime.calls import SCALARS

Summaries = dict[tuple[str, str], object]
"""By a submodule's name and an attribute's."""

_EVERY_MODULES = frozenset([*vars(nn.Module()), "_exported_dispatch", "raise_on_fallback"])
_DEPTH = 3
_MOST_WATCHED_ITEMS = 256


def own_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _EVERY_MODULES}


def summaries(model: nn.Module) -> Summaries:
    """They can be pickled, and stay as they are when an attribute is changed in place."""
    return {
        (path, name): _summary(value, _DEPTH)
        for path, module in model.named_modules()
        for name, value in own_attributes(module).items()
    }


def changed_between(before: Summaries, after: Summaries) -> list[tuple[str, str]]:
    return [key for key in before | after if before.get(key) != after.get(key)]


def _summary(value: Any, depth: int) -> object:
    if isinstance(value, (*SCALARS, complex, bytes, slice, range, enum.Enum, torch.dtype, type)):
        return repr(value)
    if isinstance(value, Tensor):
        return list(value.shape)
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return value.tobytes()
    if inspect.isroutine(value):
        return getattr(value, "__qualname__", ""), getattr(getattr(value, "__code__", None), "co_firstlineno", 0)
    if isinstance(value, functools.partial):
        return _summary([value.func, *value.args, *value.keywords.items()], depth)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    items = _contents(value) if depth else ()
    pairs = items.items() if isinstance(items, dict) else enumerate(items)
    return type(value).__name__, [(repr(key), _summary(item, depth - 1)) for key, item in pairs]


def tables_in(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The lists, tuples and dicts inside an attribute, among them the fields of an object."""
    items = _contents(value)
    if depth and items != () and len(items) <= _MOST_WATCHED_ITEMS:
        yield items
        for item in items.values() if isinstance(items, dict) else items:
            yield from tables_in(item, depth - 1)


def _contents(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return value
    if inspect.isroutine(value) or isinstance(value, type | ModuleType | nn.Module | Tensor | enum.Enum):
        return ()
    if hasattr(value, "__dict__"):
        return vars(value)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {field.name: getattr(value, field.name) for field in fields} or ()
