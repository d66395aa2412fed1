"""The judge compares values, but callers also depend on the reference's strides, and on its containers' classes."""

import copy
import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from kernelagent.export.runtime.facts import Layout
from kernelagent.sandbox.harness.strides import restrided
from kernelagent.sandbox.harness.values import leaves


class Nesting(NamedTuple):
    """A container's class and its items in order; or, with no class, the name of a leaf."""

    kind: Any
    items: Any


def nesting_of(value: Any, name: str = "output") -> Nesting:
    items: list[tuple[Any, Nesting]]
    if isinstance(value, tuple | list):
        items = [(index, nesting_of(item, f"{name}[{index}]")) for index, item in enumerate(value)]
    elif isinstance(value, dict):
        items = [(key, nesting_of(item, f"{name}[{key!r}]")) for key, item in value.items()]
    elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        items = [(key, nesting_of(item, f"{name}.{key}")) for key, item in vars(value).items()]
    else:
        return Nesting(None, name)
    return Nesting(type(value), items)


def nested_as(nesting: Nesting, found: dict[str, Any]) -> Any:
    """`found` are an output's leaves."""
    if (kind := nesting.kind) is None:
        return found[nesting.items]
    items = {key: nested_as(inner, found) for key, inner in nesting.items}
    if issubclass(kind, tuple | list):
        return kind(*items.values()) if hasattr(kind, "_fields") else kind(list(items.values()))
    made = kind.__new__(kind)
    if issubclass(kind, dict):
        for key, item in items.items():  # One by one, since transformers' outputs make attributes of them.
            made[key] = item
    else:
        vars(made).update(items)
    return made


def with_strides(output: Any, layouts: dict[str, Layout]) -> Any:
    """The output itself, if it has them."""
    tensors = {name: leaf for name, leaf in leaves(output, "output") if isinstance(leaf, Tensor)}
    relaid = {id(x): _relaid(x, layouts[name]) if name in layouts else x for name, x in tensors.items()}
    if all(relaid[id(x)] is x for x in tensors.values()):
        return output
    return copy.deepcopy(output, relaid)


def _relaid(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor if layout.strides is None or list(tensor.shape) != layout.shape else restrided(tensor, layout.strides)
