"""Writes the function that takes a call like one that has just been accepted, in as few steps as can be.

With cold caches every Python frame, loop and temporary object costs microseconds, which a short kernel feels. So
the function is one flat condition. It only recognises a call: whatever it declines gets the full examination.
"""

import functools
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from kernelagent.export.runtime.calls import SCALARS
from kernelagent.export.runtime.inputs import ALIGNMENT
from kernelagent.export.runtime.program import Program
from kernelagent.export.runtime.state import Watch

Shortcut = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]
"""From a model and the arguments of its call to the output, or else to `NotImplemented`."""

# The candidate was verified one call at a time, and its instances may share an extension.
ONE_AT_A_TIME = threading.RLock()

_SHORTCUT = """def shortcut(model, args, kwargs):
    with turn:
        if {conditions}:
            output = run({arguments})
            if {afterwards}:
                return output
            forget()
    return NotImplemented
"""


def no_shortcut(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return NotImplemented


class ShortcutWriter:
    """To be used under the conditions of the accepted call, some of which `TensorGuards` reads for itself."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._names: dict[str, Any] = {"turn": ONE_AT_A_TIME}
        self._conditions = [f"model is {self._name(model)}", f"not {self._name(torch.is_grad_enabled)}()"]
        self._conditions.append(f"{self._name(torch.get_default_dtype)}() is {self._name(torch.get_default_dtype())}")
        # `TensorGuards` overlooks dispatch modes, such as that of `make_fx`.
        self._conditions.append(f"not {self._name(torch._C._len_torch_dispatch_stack)}()")
        self._paths: dict[int, str] = {}
        self._has_tensor, self._has_object = False, False
        self._require_items("args", args)
        self._require_items("kwargs", kwargs)

    def require_default_stream(self, gpu: int) -> None:
        device, stream = map(self._name, (torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream))
        self._conditions += [f"{device}() == {gpu}", f"not {stream}({gpu})"]

    def write(
        self,
        program: Program,
        watch: Watch,
        run: Callable[..., Any],
        passed: tuple[Any, ...],
        forget: Callable[[], None],
    ) -> Shortcut:
        """`passed` is what `run` got of this call. `forget` is called once the model has changed."""
        if self._has_object or not self._has_tensor:
            return no_shortcut
        conditions = [*self._conditions, f"{self._name(program)}.builds == {self._name(program.builds)}"]
        unchanged = f"{self._name(watch.unchanged)}()"
        # The model is looked over while the GPU works, since an output from stale weights can simply be dropped.
        can_repeat = program.verified.keeps_inputs and program.verified.mode == "eval"
        source = _SHORTCUT.format(
            conditions=" and ".join(conditions if can_repeat else [*conditions, unchanged]),
            arguments=", ".join(self._paths.get(id(value)) or self._name(value) for value in passed),
            afterwards=unchanged if can_repeat else "True",
        )
        names: dict[str, Any] = self._names | {"run": run, "forget": forget}
        exec(_compiled(source), names)
        shortcut: Shortcut = names.pop("shortcut")
        # The interpreter tunes a code object to one function's globals.
        shortcut.__code__ = shortcut.__code__.replace()
        return shortcut

    def _require(self, path: str, value: Any) -> None:
        if type(value) in SCALARS:
            self._conditions.append(f"type({path}) is {self._name(type(value))} and {path} == {self._name(value)}")
        elif id(value) in self._paths:
            self._conditions.append(f"{path} is {self._paths[id(value)]}")
        elif isinstance(value, Tensor):
            # Class, shape, strides, dtype, device and dispatch keys, which also tell of autocast, TorchScript's
            # tracing and inference mode.
            guards = TensorGuards(value, dynamic_dims_sizes=None, dynamic_dims_strides=None)  # type: ignore[misc, arg-type]
            aligned = f"{path}.data_ptr() % {ALIGNMENT} == {value.data_ptr() % ALIGNMENT}"
            self._conditions += [f"{self._name(guards.check)}({path})", aligned]
            self._paths[id(value)], self._has_tensor = path, True
        elif type(value) in (tuple, list, dict):
            self._conditions.append(f"type({path}) is {type(value).__name__}")
            self._require_items(path, value)
            self._paths[id(value)] = path
        else:
            self._has_object = True

    def _require_items(self, path: str, items: Any) -> None:
        self._conditions.append(f"len({path}) == {len(items)}" if items else f"not {path}")
        if isinstance(items, dict):
            for key, item in items.items():
                name = self._name(key)
                self._conditions.append(f"{name} in {path}")
                self._require(f"{path}[{name}]", item)
        else:
            for index, item in enumerate(items):
                self._require(f"{path}[{index}]", item)

    def _name(self, value: Any) -> str:
        """No value is written into the source, which is therefore the same for all layers and sizes."""
        name = f"_{len(self._names)}"
        self._names[name] = value
        return name


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    return compile(source, "<shortcut>", "exec")
