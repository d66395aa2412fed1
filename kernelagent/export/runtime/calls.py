"""Finds the task's inputs among the arguments of a call, however the caller has spelt them."""

import functools
import inspect
from typing import Any, NoReturn

from kernelagent.export.runtime.facts import Layout, Unverified

SCALARS = (int, float, bool, str, type(None))


class Slot:
    """Stands for one of the task's inputs. It can be passed on, and nothing else."""

    def __init__(self, index: int) -> None:
        self.index = index

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("an input is looked at")

    __bool__ = __eq__ = __ne__ = _refuse


def slots_for(inputs: dict[str, Layout]) -> list[Slot | None]:
    """None stands for itself, since a test for it can't be noticed."""
    indices = {int(name.partition("[")[2].partition("]")[0]): name for name in inputs}
    absent = {index for index, name in indices.items() if name == f"inputs[{index}]" and inputs[name].literal == "None"}
    return [None if index in absent else Slot(index) for index in range(max(indices, default=-1) + 1)]


class Calling:
    """The verified call of some class's `forward`, with slots for the inputs."""

    def __init__(self, owner: Any, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._signature = inspect.signature(functools.partial(owner.forward, None))
        self._count, self._pattern = count, self._bound(args, kwargs)
        self._is_direct = False

    @classmethod
    def direct(cls, owner: Any, inputs: dict[str, Layout]) -> "Calling":
        slots = slots_for(inputs)
        calling = cls(owner, len(slots), tuple(slots), {})
        calling._is_direct = True
        return calling

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """As the judge passed them."""
        if self._is_direct and not kwargs and len(args) == self._count:
            return args
        try:
            given = self._bound(args, kwargs)
        except TypeError as error:
            raise Unverified(f"its arguments do not fit: {error}") from None
        found: dict[int, Any] = {}
        for name, pattern in self._pattern.items():
            _fill_slots(name, pattern, given[name], found)
        return tuple(map(found.get, range(self._count)))

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


def _fill_slots(name: str, pattern: Any, value: Any, found: dict[int, Any]) -> None:
    if isinstance(pattern, Slot):
        if found.setdefault(pattern.index, value) is not value:
            raise Unverified(f"{name} differs from the argument that it was the same as")
    elif type(pattern) is dict and type(value) is dict:
        if odd := sorted(map(str, pattern.keys() ^ value.keys())):
            raise Unverified(f"{name} differs from the verified call in {', '.join(odd)}")
        for key in pattern:
            _fill_slots(str(key), pattern[key], value[key], found)
    elif type(pattern) in (tuple, list) and type(value) in (tuple, list):
        if len(value) != len(pattern):
            raise Unverified(f"{name} has {len(value)} items, not {len(pattern)}")
        for index, item in enumerate(pattern):
            _fill_slots(f"{name}[{index}]", item, value[index], found)
    elif value is not pattern and not (type(value) in SCALARS and type(value) is type(pattern) and value == pattern):
        wanted = "a sequence or dict" if type(pattern) in (tuple, list, dict) else briefly(pattern)
        raise Unverified(f"{name} is {briefly(value)}, not {wanted}")


def briefly(value: Any) -> str:
    """The repr of a tensor would wait for the GPU, and that of a cache is long."""
    if type(value) in SCALARS or (type(value) in (tuple, list) and all(type(item) in SCALARS for item in value)):
        return f"{value!r:.80}"
    kind = f"a {type(value).__name__}"
    return getattr(value, "__name__", kind) if inspect.isroutine(value) else kind
