"""Which classes the task's `Model` stands for, and where its inputs are among the arguments of a call to them."""

import contextlib
import inspect
from typing import Any, NoReturn
from unittest import mock

from torch import nn

from kernelagent.export.runtime.trees import SCALARS, items_of


class Slot:
    """Stands for one of the task's inputs. It can be passed on, and nothing else."""

    def __init__(self, index: int) -> None:
        self.index = index

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("an input is looked at")

    __bool__ = __eq__ = __ne__ = _refuse


class Role:
    """A class, the verified call of its `forward`, and its name in `Model` if that is a wrapper."""

    def __init__(self, kind: Any, slots: list[Any], call: tuple[Any, Any], child: str = "") -> None:
        self.kind, self.child, self.count = kind, child, len(slots)
        caches = [each.tensors.index for each in (*call[0], *call[1].values()) if _is_cache(each)]
        self.cache: int | None = caches[0] if caches else None
        """Which input stands for a layer of the caller's cache."""
        call = _without_caches(call)
        self.is_direct = not call[1] and list(map(id, call[0])) == list(map(id, slots)) and all(map(is_slot, slots))
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
        self.names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self.pattern = self._bound(*call)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | str:
        """As the judge passed them, or else how the call differs."""
        if self.is_direct and not kwargs and len(args) == self.count:
            return args
        given, found = self._bound(args, kwargs), [None] * self.count
        for name in given:
            if name not in self.pattern:
                return f"the verified call has no argument {name}"
        for name, pattern in self.pattern.items():
            if name not in given or not _fill(pattern, given[name], found):
                return f"its argument {name} is not as in the verified call"
        return tuple(found)

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = {self.names[i] if i < len(self.names) else str(i): value for i, value in enumerate(args)}
        return {**self.defaults, **named, **kwargs}


def is_slot(value: Any) -> bool:
    return isinstance(value, Slot)


def _is_cache(value: Any) -> bool:
    """As `capture` writes them, around one of the task's inputs."""
    return type(value).__name__ in ("StaticCacheLayer", "DynamicCacheLayer") and is_slot(value.tensors)


def _without_caches(call: tuple[Any, Any]) -> tuple[Any, Any]:
    def bare(value: Any) -> Any:
        return value.tensors if _is_cache(value) else value

    return tuple(map(bare, call[0])), {name: bare(value) for name, value in call[1].items()}


def _fill(pattern: Any, value: Any, found: list[Any]) -> bool:
    if type(pattern) is Slot:
        earlier, found[pattern.index] = found[pattern.index], value
        return earlier is None or earlier is value
    if type(pattern) in SCALARS:
        return type(value) is type(pattern) and bool(value == pattern)
    wanted, given = items_of(pattern, ""), items_of(value, "")
    if wanted is None or given is None or len(wanted) != len(given):
        return value is pattern
    items = {key: item for key, _, item in given}
    return all(key in items and _fill(item, items[key], found) for key, _, item in wanted)


def roles_of(model: nn.Module, inputs: list[Any]) -> list[Role]:
    """Its base class or its only child, if it merely passes its inputs on to that; and, last, its own class."""
    # None stands for itself, since a test for it can't be noticed.
    slots = [None if value is None else Slot(index) for index, value in enumerate(inputs)]
    (own, base), children, roles = type(model).__mro__[:2], list(model.named_children()), []
    overridden = {name for name in vars(own) if not name.startswith("__") and hasattr(base, name)}
    if issubclass(base, nn.Module) and base.forward is not nn.Module.forward and overridden <= {"forward"}:
        roles += _passed_on(model, slots, base, base) if overridden else [Role(base, slots, (slots, {}))]
    if len(children) == 1 and not [*model.parameters(recurse=False), *model.buffers(recurse=False)]:
        [(name, child)] = children
        if not (child._forward_hooks or child._forward_pre_hooks):
            roles += _passed_on(model, slots, type(child), child, name)
    return [*roles, Role(own, slots, (slots, {}))]


def _passed_on(model: nn.Module, slots: list[Any], kind: type, owner: Any, child: str = "") -> list[Role]:
    """The call that reaches `owner` must be the only one, hold every input, and have its result returned as it is.

    A cache that grows is returned after it.
    """
    # The errors of code that takes a slot for a tensor.
    with contextlib.suppress(TypeError, AttributeError, AssertionError, ValueError, RuntimeError):
        with mock.patch.object(owner, "forward", return_value=Slot(-1)) as forward:
            returned = model(*slots)
        args, kwargs = forward.call_args
        role, wanted = Role(kind, slots, (args, kwargs), child), [forward.return_value]
        wanted += [each.tensors for each in (*args, *kwargs.values()) if type(each).__name__ == "DynamicCacheLayer"]
        found = [*(returned if wanted[1:] else [returned]), *role.inputs(*_without_caches((args, kwargs)))]
        return [role] * (forward.call_count == 1 and list(map(id, found)) == list(map(id, wanted + slots)))
    return []
