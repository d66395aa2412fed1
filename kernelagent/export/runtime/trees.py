"""Takes nested values apart and puts them together, in ways that `torch.compile` can follow."""

import dataclasses
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

SCALARS = (int, float, bool, str, type(None))
Steps = tuple[Any, ...]
"""A way into a module: attributes by name, and items as a key in a tuple."""
OWN_FORWARD = ("forward",)
"""The patched module's. Only its class's counts, since one on the instance calls the patch or else bypasses it."""


class Unset:
    """What `follow` gives for an attribute that is not there."""


def follow(value: Any, steps: Steps) -> Any:
    for step in steps:
        value = getattr(value, step, Unset) if isinstance(step, str) else value[step[0]]
    return value


def mark(value: Any, steps: Steps, kind: type) -> object:
    """What tells one value of this attribute from another, as far as `torch.compile` can follow."""
    owner, key = follow(value, steps[:-1]), steps[-1]
    # Through its class, which all layers share, a method costs the fewest guards. `hasattr` becomes one, and `in` none.
    is_inherited = steps == OWN_FORWARD or (hasattr(owner, key) and key not in vars(owner))
    if is_inherited and isinstance(found := getattr(kind, key, None), FunctionType):
        return found.__code__.co_qualname, True
    if isinstance(found := getattr(owner, key, Unset), MethodType) and hasattr(found, "__code__"):
        return found.__code__.co_qualname, found.__self__ is owner
    return found if type(found) in SCALARS else (found is Unset,)


def items_of(value: Any, name: str) -> list[tuple[Any, str, Any]] | None:
    """The key, the judge's name and the value of each item of a container."""
    if isinstance(value, (Tensor, *SCALARS)):
        return None
    if isinstance(value, (tuple, list)):
        return [(index, f"{name}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return [(key, f"{name}[{key!r}]", item) for key, item in value.items()]
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
        return [(key, f"{name}.{key}", item) for key, item in vars(value).items()]
    return None


def flat(value: Any, name: str) -> dict[str, Any]:
    if (items := items_of(value, name)) is None:
        return {name: value}
    return {key: leaf for _, inner, item in items for key, leaf in flat(item, inner).items()}


def nesting_of(value: Any, name: str) -> Any:
    """A leaf's name; or a function that makes the container, and the nestings of its items."""
    if (items := items_of(value, name)) is None:
        return name
    form = "fields" if dataclasses.is_dataclass(value) or hasattr(value, "_fields") else "items"
    keys = getattr(value, "_fields", None) or [key for key, _, _ in items]
    form = "list" if form == "items" and not isinstance(value, dict) else form
    return (
        type(value),
        form,
        [(key, nesting_of(item, inner)) for key, (_, inner, item) in zip(keys, items, strict=True)],
    )


def nested(nesting: Any, leaves: dict[str, Any]) -> Any:
    if isinstance(nesting, str):
        return leaves[nesting]
    kind, form, inner = nesting
    items = {key: nested(each, leaves) for key, each in inner}
    return kind(**items) if form == "fields" else kind(list(items.values()) if form == "list" else items)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in flat(value, "").values() if isinstance(leaf, Tensor)]
