"""The task and the candidate of one export."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from kernelagent.export.runtime.calls import Calling
from kernelagent.export.runtime.facts import Layout, Verified
from kernelagent.export.runtime.isolation import isolated
from kernelagent.export.runtime.likeness import alike
from kernelagent.export.runtime.namespaces import EmbeddedPackage
from kernelagent.sandbox.harness.modules import OnDevice, as_arguments


class Program:
    def __init__(self, task: str, helpers: dict[str, str], candidate: str, verified: Verified) -> None:
        self.candidate, self.verified = candidate, verified
        self.builds = 0
        """How many times the candidate has been made in this process."""
        self.rewrites_weights = False
        """The candidate was seen to write to its weights, so it can't share the model's."""
        self.accepted: dict[object, dict[str, Layout]] = {}
        """The layouts of recent calls, by their outlines. One layer's examination serves all."""
        digest = hashlib.sha256(repr((task, helpers, candidate)).encode()).hexdigest()
        self.package = EmbeddedPackage(f"_exported_{digest[:16]}", helpers)
        self._home = torch.device(verified.device if torch.cuda.is_available() else "cpu")
        with isolated(), OnDevice(self._home):
            torch.set_default_dtype(torch.float32)
            self.task = self.package.run("__task__", task)
            self.default_dtype = torch.get_default_dtype()
            """The task may have set one for its model."""
        self.calling = Calling.direct(self.task.Model, verified.inputs)
        self.example = functools.lru_cache(maxsize=256)(self._example)

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether these are the constructor's verified arguments."""
        return alike(self._bound(*args, **kwargs), self._bound(*self.init_arguments()))

    def init_arguments(self) -> list[Any]:
        with self.as_judged(self._home):
            return as_arguments(getattr(self.task, "get_init_inputs", list)())

    @contextlib.contextmanager
    def as_judged(self, device: torch.device) -> Iterator[None]:
        """For running the task's or the candidate's own code."""
        with isolated(), OnDevice(device):
            torch.set_default_dtype(self.default_dtype)
            yield

    def _example(self, /, **size: int) -> list[Any] | None:
        """The task's own inputs, with tensors that have no memory."""
        meta = torch.device("meta")
        try:
            with self.as_judged(meta), meta:
                return as_arguments(self.task.get_inputs(**size))
        except Exception:  # noqa: BLE001 - the task's own code, which may look at the values that it draws
            return None

    def _bound(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = inspect.signature(functools.partial(self.task.Model.__init__, None)).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments
