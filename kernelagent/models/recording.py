"""Records the calls that one submodule gets."""

import dataclasses
import difflib
import enum
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kernelagent.errors import UsageError
from kernelagent.models.examples import Call
from kernelagent.sandbox.harness.buffer import exact_copy

_CONSTANTS = (type(None), int, float, str, torch.dtype, torch.device, enum.Enum)


class Seen(NamedTuple):
    """One call, with copies of its tensors as they were before it."""

    arguments: dict[str, Any]
    """By the names of `forward`'s parameters."""
    positional: int
    """How many of them, from the first, can be passed without a keyword."""

    @property
    def leaves(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self.map(found.__setitem__)
        return found

    def map(self, change: Callable[[str, Any], Any]) -> "Seen":
        return Seen({name: _mapped(value, name, change) for name, value in self.arguments.items()}, self.positional)

    @property
    def twins(self) -> dict[str, str]:
        """For each further name of one tensor, its first."""
        return _twins({name: id(leaf) for name, leaf in self.leaves.items() if isinstance(leaf, Tensor)})

    def copy(self, twins: dict[str, str] | None = None) -> "Seen":
        """`twins` are those that stay one tensor. By default all do."""
        twins = self.twins if twins is None else twins
        own = {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, Tensor) and name not in twins}
        copies = {name: exact_copy(leaf.detach()) for name, leaf in own.items()}
        return self.map(lambda name, leaf: copies.get(twins.get(name, name), leaf))

    def call(self) -> Call:
        named = list(self.arguments.items())
        return Call(tuple(value for _, value in named[: self.positional]), dict(named[self.positional :]))


def lineage(model: nn.Module, path: str) -> list[nn.Module]:
    """The submodule, then its parents up to the model."""
    paths = [name for name, _ in model.named_modules(remove_duplicate=False)]
    if path not in paths:
        near = [name for name in paths if name.endswith(f".{path}")] or difflib.get_close_matches(str(path), paths, 3)
        advice = f"Did you mean {' or '.join(map(repr, near[:3]))}?" if near else "`hotspots` prints some paths."
        raise UsageError(f"{type(model).__name__} has no submodule {path!r}. {advice}")
    parts = path.split(".") if path else []
    return [model.get_submodule(".".join(parts[:count])) for count in range(len(parts), -1, -1)]


def record(model: nn.Module, module: nn.Module, calls: list[Call]) -> list[Seen]:
    """One call for each size. Two arguments are one tensor in them if they were in every call."""
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError("It is a TorchScript module. Capture it before it is scripted or traced.")
    found: dict[str, Seen] = {}
    identities: dict[str, list[int]] = defaultdict(list)

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise UsageError("It runs under autocast, which an export does not serve. Cast the model instead.")
        seen = _named(module, args, kwargs)
        key = repr({name: _outline(name, leaf) for name, leaf in seen.leaves.items()})
        for name, leaf in seen.leaves.items():
            identities[name].append(id(leaf))
        if key not in found:
            found[key] = seen.copy()

    with module.register_forward_pre_hook(note, with_kwargs=True):
        for call in calls:
            model(*call.args, **call.kwargs)
    if not found:
        raise UsageError("The examples never call it. Choose a submodule that `hotspots` lists.")
    # An expert that got no token has nothing to time.
    filled = [seen for seen in found.values() if all(tensor.numel() for tensor in seen.call().tensors)]
    alike = _alike(filled or list(found.values()))
    names = [name for name, leaf in alike[0].leaves.items() if isinstance(leaf, Tensor)]
    twins = _twins({name: tuple(identities[name]) for name in names})
    return [seen if seen.twins == twins else seen.copy(twins) for seen in alike]


def _twins(identities: dict[str, Hashable]) -> dict[str, str]:
    firsts = {identity: name for name, identity in reversed(identities.items())}
    return {name: firsts[identity] for name, identity in identities.items() if firsts[identity] != name}


def _named(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Seen:
    signature = inspect.signature(module.forward)
    if not hasattr(module.forward, "__wrapped__"):  # A decorator may treat keywords in a way of its own.
        bound = signature.bind(*args, **kwargs)
        args, kwargs = bound.args, bound.kwargs
    declared = [name for name, each in signature.parameters.items() if each.kind < each.VAR_POSITIONAL]
    names = itertools.chain(declared, (f"argument_{index}" for index in itertools.count(len(declared))))
    return Seen(dict(zip(names, args, strict=False)) | kwargs, len(args))


def _outline(name: str, leaf: Any) -> object:
    if isinstance(leaf, _CONSTANTS):
        return leaf
    if type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided and not leaf.is_nested:
        return leaf.shape, leaf.dtype
    kind = "sparse or nested tensor" if type(leaf) is Tensor else type(leaf).__name__
    advice = "Run the examples with use_cache=False, or capture" if "cache" in kind.lower() else "Capture"
    raise UsageError(
        f"Its argument {name} is a {kind}, and a task's inputs are plain tensors, numbers, strings and None, alone "
        f"or in tuples, lists, dicts and dataclasses. {advice} a submodule that takes only those."
    )


def _alike(seen: list[Seen]) -> list[Seen]:
    first, *others = ({name: _kind(leaf) for name, leaf in each.leaves.items()} for each in seen)
    for other in others:
        for name in first | other:
            if first.get(name) != other.get(name):
                raise UsageError(
                    f"Its argument {name} is {first.get(name, 'absent')} in one call and {other.get(name, 'absent')} "
                    "in another, and only sizes may vary within a task. Capture each kind of call on its own."
                )
    return [Seen({name: each.arguments[name] for name in seen[0].arguments}, seen[0].positional) for each in seen]


def _kind(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"a {leaf.dim()}-dimensional {leaf.dtype} tensor"
    return "an int" if type(leaf) is int else repr(leaf)


def _mapped(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    kind = type(value)
    if isinstance(value, tuple) or kind is list:
        items = [_mapped(item, f"{name}[{index}]", change) for index, item in enumerate(value)]
        return kind(*items) if hasattr(kind, "_fields") else items if kind is list else tuple(items)
    if kind is dict:
        return {key: _mapped(item, f"{name}[{key!r}]", change) for key, item in value.items()}
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return kind(**{field: _mapped(getattr(value, field), f"{name}.{field}", change) for field in fields})
    return change(name, value)
