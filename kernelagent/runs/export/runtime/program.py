"""The task and the candidate of one export."""

import functools
import hashlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.runs.export.runtime.facts import Verified
from kernelagent.runs.export.runtime.isolation import isolated
from kernelagent.runs.export.runtime.namespaces import EmbeddedPackage
from kernelagent.sandbox.harness.modules import OnDevice, as_arguments
from kernelagent.sandbox.harness.values import leaves


class Program:
    def __init__(self, task: str, helpers: dict[str, str], candidate: str, verified: Verified) -> None:
        self.candidate, self.verified = candidate, verified
        self.builds = 0
        """How many times the candidate has been made in this process."""
        digest = hashlib.sha256(repr((task, helpers, candidate)).encode()).hexdigest()
        self.package = EmbeddedPackage(f"_exported_{digest[:16]}", helpers)
        self._home = torch.device(verified.device if torch.cuda.is_available() else "cpu")
        with isolated(), OnDevice(self._home):
            torch.set_default_dtype(torch.float32)
            self.task = self.package.run("__task__", task)
            self.default_dtype = torch.get_default_dtype()
            """The task may have set one for its model."""
        self.forward_signature = inspect.signature(functools.partial(self.task.Model.forward, None))

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether these are the constructor's verified arguments."""
        return alike(self._bound(*args, **kwargs), self._bound(*self.init_arguments()))

    def init_arguments(self) -> list[Any]:
        with isolated(), OnDevice(self._home):
            torch.set_default_dtype(self.default_dtype)
            return as_arguments(getattr(self.task, "get_init_inputs", list)())

    @functools.cached_property
    def example(self) -> dict[str, Any]:
        """The task's own inputs by name, with tensors that have no memory."""
        meta = torch.device("meta")
        try:
            with isolated(), meta, OnDevice(meta):
                torch.set_default_dtype(self.default_dtype)
                return dict(leaves(as_arguments(self.task.get_inputs()), "inputs"))
        except (RuntimeError, TypeError):  # It looks at the values that it draws.
            return {}

    def _bound(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = inspect.signature(functools.partial(self.task.Model.__init__, None)).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


def alike(one: Any, other: Any, depth: int = 20) -> bool:
    """The user's classes are other objects than the embedded ones, so they are compared by name and content."""
    if one is other or depth == 0:
        return one is other
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        # Drawn values are weights, which reach the candidate with the others. Indices and masks are structure.
        same_kind = (one.shape, one.dtype) == (other.shape, other.dtype)
        return same_kind and (one.is_floating_point() or torch.equal(one.cpu(), other.cpu()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(alike(a, b, depth - 1) for a, b in zip(one, other, strict=True))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(alike(one[key], other[key], depth - 1) for key in one)
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one == other
    if type(one).__name__ != type(other).__name__:
        return False
    if inspect.isfunction(one):
        return alike(_meaning(one), _meaning(other), depth - 1)
    if isinstance(one, nn.Module):
        return repr(one) == repr(other)
    if isinstance(one, type):
        return bool(one.__qualname__ == other.__qualname__)
    if getattr(one, "__dict__", None):
        return alike(vars(one), vars(other), depth - 1)
    return repr(one) == repr(other)


def _meaning(function: Any) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    code = function.__code__
    return [code.co_code, code.co_consts, code.co_names, function.__defaults__, cells]
