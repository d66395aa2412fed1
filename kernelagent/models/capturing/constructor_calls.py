"""Remembers what modules were made with, for those that keep no trace of it, such as a config that is only read."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from torch import nn

_ARGUMENTS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


@contextmanager
def remembering(wanted: Callable[[Any], bool]) -> Iterator[None]:
    """The `wanted` arguments of each module that is made meanwhile."""
    original = nn.Module.__init__

    def init(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        frame = inspect.currentframe()
        # Up through the constructors of its bases, to its own.
        while frame and (frame := frame.f_back) and frame.f_code.co_name == "__init__":
            names, _, _, values = inspect.getargvalues(frame)
            if not names or values.get(names[0]) is not module:
                break
            _ARGUMENTS[module] = {name: values[name] for name in names[1:] if name in values and wanted(values[name])}

    with mock.patch.object(nn.Module, "__init__", init):
        yield


def remembered(module: nn.Module) -> dict[str, Any]:
    return _ARGUMENTS.get(module, {})
