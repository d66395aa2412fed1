"""Records the calls that one submodule gets."""

import dataclasses
import difflib
import enum
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from kernelagent.errors import UsageError
from kernelagent.export.runtime import caches
from kernelagent.models.examples import Call
from kernelagent.sandbox.harness.buffer import exact_copy
from kernelagent.sandbox.harness.values import leaves

_CONSTANTS = (type(None), int, float, str, torch.dtype, torch.device, enum.Enum)
_KEPT_SIZES = 64


class Seen(NamedTuple):
    """One call, with copies of its tensors as they were before it."""

    arguments: dict[str, Any]
    """By the names of `forward`'s parameters."""
    positional: int
    """How many of them, from the first, can be passed without a keyword."""
    cache: str = ""
    """The argument that was a cache of transformers', and is one layer's tensors here."""
    result: dict[str, Any] | None = None
    """For a call with a cache: the leaves of its output and of those tensors after it."""
    autocast: torch.dtype | None = None
    gradients: frozenset[str] | None = None
    """The arguments that needed one in any call of its kind. None unless the module was being trained."""

    @contextmanager
    def conditions(self, device: torch.device) -> Iterator[None]:
        """Under which to repeat its forward pass."""
        with torch.no_grad(), torch.autocast(device.type, self.autocast, bool(self.autocast), cache_enabled=False):
            yield

    @property
    def has_static_cache(self) -> bool:
        return "length" in self.arguments.get(self.cache, ())

    @property
    def leaves(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self.map(found.__setitem__)
        return found

    def map(self, change: Callable[[str, Any], Any]) -> "Seen":
        return self._replace(arguments={name: _mapped(x, name, change) for name, x in self.arguments.items()})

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


class Recorder:
    """Inside its `with`, it keeps one call of the module for each kind and size."""

    def __init__(self, module: nn.Module, *, steps_apart: bool) -> None:
        """`steps_apart`: calls on a single token are a kind of their own."""
        if isinstance(module, torch.jit.ScriptModule):
            raise UsageError("It is a TorchScript module. Capture it before it is scripted or traced.")
        self._module, self._steps_apart, self._hooks = module, steps_apart, ExitStack()
        self._found: dict[str, dict[str, Seen]] = defaultdict(dict)
        self._identities: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._gradients: dict[str, frozenset[str]] = {}
        self._counts: Counter[str] = Counter()
        self._error: UsageError | None = None
        self._under_way: tuple[dict[str, Seen], str, Any] | None = None

    def __enter__(self) -> Self:
        self._hooks.enter_context(self._module.register_forward_pre_hook(self._before, with_kwargs=True))
        self._hooks.enter_context(self._module.register_forward_hook(self._after))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def kinds(self) -> dict[str, list[Seen]]:
        """The most frequent first. Two arguments are one tensor in them if they were in every call."""
        if self._error or not self._found:
            raise self._error or UsageError("The examples never call it. Choose a submodule that `hotspots` lists.")
        return {kind: self._calls_of(kind) for kind, _ in self._counts.most_common()}

    def _calls_of(self, kind: str) -> list[Seen]:
        found = [seen._replace(gradients=self._gradients.get(kind)) for seen in self._found[kind].values()]
        # An expert that got no token has nothing to time.
        found = [seen for seen in found if all(tensor.numel() for tensor in seen.call().tensors)] or found
        found = [each._replace(arguments={name: each.arguments[name] for name in found[0].arguments}) for each in found]
        names = [name for name, leaf in found[0].leaves.items() if isinstance(leaf, Tensor)]
        twins = _twins({name: tuple(self._identities[kind][name]) or name for name in names})
        return [seen if seen.twins == twins else seen.copy(twins) for seen in found]

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            seen, layer = _with_plain_cache(module, _named(module, args, kwargs))
            size = repr(sorted((name, _outline(name, leaf)) for name, leaf in seen.leaves.items()))
        except UsageError as error:  # The model's other calls go on.
            self._error = error
            return
        kind = kind_of(module, args, kwargs, steps_apart=self._steps_apart)
        self._counts[kind] += 1
        if torch.is_grad_enabled():
            needed = {name for name, value in seen.arguments.items() if gradients_in(value)}
            self._gradients[kind] = self._gradients.get(kind, frozenset()) | needed
        for name, leaf in seen.leaves.items():
            self._identities[kind][name].append(id(leaf))
        if size not in (sizes := self._found[kind]):
            _thin_out(sizes)
            sizes[size] = seen.copy()
            self._under_way = (sizes, size, layer) if seen.cache else None

    def _after(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._under_way:
            (sizes, size, layer), self._under_way = self._under_way, None
            seen, after = sizes[size], caches.tensors_of(layer, torch.empty(0), {})
            if caches.is_static(layer) and not seen.has_static_cache:  # It has only now allocated.
                seen.arguments[seen.cache] = {name: torch.zeros_like(tensor) for name, tensor in after.items()}
            found = leaves((output, after), "output")
            result = {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in found}
            sizes[size] = seen._replace(result=result)


def kind_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, steps_apart: bool) -> str:
    """Equal for the calls that one task can make, which differ only in their sizes."""
    found = (seen := _named(module, args, kwargs)).leaves
    first = next(iter(found.values()), None)
    is_step = steps_apart and isinstance(first, Tensor) and first.dim() == 3 and first.shape[1] == 1
    return repr([is_step, seen.autocast, *sorted((name, _kind(module, leaf)) for name, leaf in found.items())])


def gradients_in(value: Any) -> int:
    """How many of its tensors need one."""
    return sum(tensor.requires_grad for tensor in Call((value,), {}).tensors)


def _with_plain_cache(module: nn.Module, seen: Seen) -> tuple[Seen, Any]:
    """Also the cache's layer that the module works on, or None."""
    name = next((name for name, value in seen.arguments.items() if caches.is_cache(value)), None)
    if name is None:
        return seen, None
    hidden, index = next(iter(seen.arguments.values())), _layer_index(module)
    if index is None or not isinstance(hidden, Tensor) or hidden.dim() != 3:
        raise UsageError(f"It takes a cache in {name}, and is not a single layer. Capture one of its layers.")
    if isinstance(layer := caches.layer_of(seen.arguments[name], index, hidden), str):
        raise UsageError(f"No task can stand for it, as {layer}. Capture a submodule that takes no cache.")
    tensors = caches.tensors_of(layer, hidden, {}) if layer.is_initialized else {}
    return seen._replace(arguments=seen.arguments | {name: tensors}, cache=name), layer


def _layer_index(module: nn.Module) -> int | None:
    indices = {vars(each).get("layer_idx") for each in module.modules()} - {None}
    return indices.pop() if len(indices) == 1 else None


def _thin_out(sizes: dict[str, Seen]) -> None:
    """A long generation has thousands. The ends of each dimension's range stay."""
    if len(sizes) >= _KEPT_SIZES:
        shapes = {key: [n for x in seen.call().tensors for n in x.shape] for key, seen in sizes.items()}
        ends = {
            end(shapes, key=lambda key: shapes[key][dim])
            for dim in range(len(min(shapes.values())))
            for end in (min, max)
        }
        for key in [key for key in sizes if key not in ends][::2]:
            del sizes[key]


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
    device = next(iter([*Call(args, kwargs).tensors, torch.empty(0)])).device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    autocast = torch.get_autocast_dtype(device) if is_cast else None
    return Seen(dict(zip(names, args, strict=False)) | kwargs, len(args), autocast=autocast)


def _outline(name: str, leaf: Any) -> object:
    if isinstance(leaf, _CONSTANTS):
        return leaf
    if type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided and not leaf.is_nested:
        return leaf.shape, leaf.dtype
    kind = "sparse or nested tensor" if type(leaf) is Tensor else type(leaf).__name__
    raise UsageError(
        f"Its argument {name} is a {kind}, and a task's inputs are plain tensors, numbers, strings and None, alone "
        f"or in tuples, lists, dicts and dataclasses. Capture a submodule that takes only those."
    )


def _kind(module: nn.Module, leaf: Any) -> str:
    if caches.is_cache(leaf):
        layer = [*getattr(leaf, "layers", ())][_layer_index(module) or 0 :][:1]
        is_static = any(map(caches.is_static, layer))
        window = ", sliding" if layer and getattr(layer[0], "is_sliding", False) else ""
        return ("static" if is_static else f"dynamic, {bool(layer and layer[0].get_seq_length())}") + window
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_nested:
        return repr(leaf) if isinstance(leaf, _CONSTANTS) and type(leaf) is not int else type(leaf).__name__
    # Batches of one and of many must not count as two layouts, so the first dimension is left out.
    strides = [stride for size, stride in zip(leaf.shape[1:], leaf.stride()[1:], strict=True) if size > 1 and stride]
    return f"{leaf.dim()} {leaf.dtype} {strides == sorted(strides, reverse=True)}"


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
