"""Sees what the model returns to `run`, from outside any compiled region."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn


class Entries:
    """The outermost modules that `run` calls. It takes the place of `torch.compile` for good."""

    def __init__(self, modules: list[nn.Module], *, pretend: bool) -> None:
        self.modules, self.pretend = modules, pretend
        """While `pretend` holds, what would be compiled runs as it is, and is told that it is being compiled."""
        self._listener: Callable[[Any], None] | None = None
        self._inside, self._compiles, self._stock = False, not pretend, torch.compile
        torch.compile = self._compile  # type: ignore[assignment]
        for module in modules:
            module.register_forward_hook(self._hook)

    @contextmanager
    def telling(self, listener: Callable[[Any], None]) -> Iterator[None]:
        self._listener = listener
        yield
        self._listener = None

    def _hook(self, _: nn.Module, __: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._listener and not self._inside:
            self._listener(output)

    def _compile(self, function: Any = None, **options: Any) -> Any:
        owner = getattr(function, "__self__", None)
        compiled = self._stock(function, **options) if self._compiles or function is None else function
        is_entry = any(owner is module for module in self.modules) and function.__name__ != "forward"
        if not (is_entry or (isinstance(owner, nn.Module) and not self._compiles)):
            return compiled

        def call(*args: Any, **kwargs: Any) -> Any:
            with _as_if_compiling() if self.pretend else ExitStack():
                self._inside = is_entry
                output = compiled(*args, **kwargs)
                self._inside = False
            if is_entry and self._listener:
                self._listener(output)
            return output

        return call


def _as_if_compiling() -> Any:
    """An export is not deceived, so that it serves and counts these calls as eager ones."""
    return mock.patch.object(torch.compiler, "is_compiling", lambda: "EXPORTS" not in sys._getframe(1).f_globals)
