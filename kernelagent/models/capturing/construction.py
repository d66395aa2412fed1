"""Recovers the arguments that a module was made with, by building it from guesses until it comes out the same."""

import copy
import heapq
import inspect
import math
import time
import warnings
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kernelagent.errors import UsageError
from kernelagent.models.capturing.guesses import Guesses
from kernelagent.models.capturing.likeness import Likeness, weights

_MAX_BUILDS = 3000
_MAX_SECONDS = 60

Choice = tuple[int, ...]
"""For each parameter, the number of a guess."""


class Arguments(NamedTuple):
    positional: dict[str, Any]
    """By their parameters' names."""
    keywords: dict[str, Any]


def recover(module: nn.Module, parents: list[nn.Module]) -> Arguments:
    return recover_with_attached(module, parents, {}, may_attach=False)[0]


def recover_with_attached(
    module: nn.Module, parents: list[nn.Module], given: dict[str, Any], *, may_attach: bool = True
) -> tuple[Arguments, list[str]]:
    """Also the submodules that were put in afterwards, as a cache may be. `given` are the arguments that are known."""
    if not given and (contents := _contents(module)) is not None:
        return Arguments(contents, {}), []
    search = _Search(module, parents, given, may_attach)
    choice, fault = search.run()
    if fault is None:
        return search.arguments(choice), search.attached
    names = ", ".join(f'"{name}": ...' for name in search.parameters if name not in given)
    advice = f"Keep them as its attributes, or give `capture` init={{{names}}}" if names else "Check `init`"
    raise UsageError(
        f"Cannot work out the arguments of {type(module).__name__}. At best, {fault}. {advice}. "
        "If the module was changed after it was made, give that change a class of its own."
    )


def _contents(module: nn.Module) -> dict[str, Any] | None:
    """The arguments of torch's containers."""
    children, init = module._modules, type(module).__init__
    if init is nn.Sequential.__init__:
        if list(children) == [str(index) for index in range(len(children))]:
            return dict(children)
        return {"modules": OrderedDict(children)}
    if init is nn.ModuleList.__init__:
        return {"modules": list(children.values())}
    return {"modules": dict(children)} if init is nn.ModuleDict.__init__ else None


def _parameters(cls: type[nn.Module]) -> dict[str, inspect.Parameter]:
    """A constructor that takes `**kwargs` is taken to hand them to its base."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(_undecorated(vars(base)["__init__"])).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if found:
            named = [each.replace(kind=each.KEYWORD_ONLY) for each in named if each.default is not each.empty]
        found |= {
            each.name: each for each in named if each.name not in found and (base, each.name) != (nn.RNNBase, "mode")
        }
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return found


def _undecorated(init: Any) -> Any:
    """A class decorator may wrap the constructor and not say so, as transformers' does for attention."""
    cells = getattr(init, "__closure__", None) or ()
    inner = [cell.cell_contents for cell in cells if getattr(cell.cell_contents, "__name__", "") == "__init__"]
    return _undecorated(inner[0]) if inner and init.__name__ != "__init__" else init


class _Search:
    def __init__(self, module: nn.Module, parents: list[nn.Module], given: dict[str, Any], may_attach: bool) -> None:
        self._module, self._likeness, self._may_attach = module, Likeness(module), may_attach
        self.attached: list[str] = []
        self.parameters = _parameters(type(module))
        self.parameters |= {
            name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            for name in given
            if name not in self.parameters
        }
        guesses = Guesses(module, parents)
        self._guesses = [[given[name]] if name in given else guesses.of(each) for name, each in self.parameters.items()]
        self._faults: dict[Choice, tuple[float, str | None]] = {}
        self._device = "meta"

    def run(self) -> tuple[Choice, str | None]:
        """Best first, changing one argument at a time. Returns the best choice, and what is wrong with it."""
        start = (0,) * len(self._guesses)
        if not all(self._guesses):
            return start, "nothing that it holds looks like one of them"
        deadline = time.monotonic() + _MAX_SECONDS
        waiting = [(self._score(start), 0, start)]
        while waiting and waiting[0][0] and len(self._faults) < _MAX_BUILDS and time.monotonic() < deadline:
            score, _, choice = waiting[0]
            for other in self._neighbours(choice):
                heapq.heappush(waiting, (self._score(other), sum(other), other))
                if waiting[0][0] < score or time.monotonic() > deadline:
                    break
            else:
                if self._may_attach and score < math.inf and self._lacks_only_submodules(choice):
                    return choice, None
                waiting.remove((score, sum(choice), choice))
                heapq.heapify(waiting)
        best = min(self._faults, key=lambda choice: self._faults[choice][0])
        return best, self._faults[best][1]

    def arguments(self, choice: Choice) -> Arguments:
        """Without those that are at their defaults."""
        found = Arguments({}, {})
        for parameter, guesses, index in zip(self.parameters.values(), self._guesses, choice, strict=True):
            value = guesses[index]
            required = parameter.default is parameter.empty
            if parameter.kind is parameter.POSITIONAL_ONLY or (
                required and parameter.kind is not parameter.KEYWORD_ONLY
            ):
                found.positional[parameter.name] = value
            elif required or not _is_default(value, parameter.default):
                found.keywords[parameter.name] = value
        return found

    def _lacks_only_submodules(self, choice: Choice) -> bool:
        built = self._build(self.arguments(choice))
        own, self.attached = dict(built.named_modules(remove_duplicate=False)), []
        for path, child in self._module.named_modules(remove_duplicate=False):
            parent, _, name = path.rpartition(".")
            if path not in own and parent in own and not name.isdigit():
                self.attached.append(path)
                setattr(own[parent], name, child)
        if self._likeness.differences(built):
            self.attached = []
        return bool(self.attached)

    def _neighbours(self, choice: Choice) -> list[Choice]:
        changes = sorted((index, place) for place, each in enumerate(self._guesses) for index in range(len(each)))
        others = ((*choice[:place], index, *choice[place + 1 :]) for index, place in changes)
        return [other for other in others if other not in self._faults]

    def _score(self, choice: Choice) -> float:
        try:
            differences = self._likeness.differences(self._build(self.arguments(choice)))
        except Exception as error:  # noqa: BLE001 - the user's constructor, on a wrong guess
            if self._device == "meta" and "meta" in str(error).lower() and isinstance(error, RuntimeError):
                self._device = "cpu"  # It reads the values of a tensor that it makes.
                return self._score(choice)
            self._faults[choice] = math.inf, f"its constructor raises {type(error).__name__}: {error!s:.200}"
        else:
            self._faults[choice] = len(differences), differences[0] if differences else None
        return self._faults[choice][0]

    def _build(self, arguments: Arguments) -> nn.Module:
        # On copies, since a constructor may change its config, or initialise a module that it is given.
        positional, keywords = copy.deepcopy(arguments, self._hollow_weights(arguments))
        with warnings.catch_warnings(action="ignore"), torch.device(self._device), _Bounded(self._module):
            return type(self._module)(*positional.values(), **keywords)

    def _hollow_weights(self, arguments: Arguments) -> dict[int, Any]:
        values = [*arguments.positional.values(), *arguments.keywords.values()]
        tensors = (each for value in values if isinstance(value, nn.Module) for each in value.parameters())
        return {id(each): nn.Parameter(torch.empty_like(each, device="meta"), each.requires_grad) for each in tensors}


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str | tuple) and repr(value) == repr(default))


class _Bounded(TorchFunctionMode):
    """Stops a build from a wild guess, such as the size of the vocabulary for the number of layers."""

    def __init__(self, like: nn.Module) -> None:
        super().__init__()
        tensors = weights(like).values()
        self._steps = 2000 + 100 * len(tensors)
        self._elements = 2**26 + 2 * max((tensor.numel() for tensor in tensors), default=0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._steps -= 1
        if self._steps < 0 or (isinstance(result, Tensor) and not result.is_meta and result.numel() > self._elements):
            raise MemoryError("it would be far larger than the module")
        return result
