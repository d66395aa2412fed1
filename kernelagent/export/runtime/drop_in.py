"""What makes the task's `Model` into `ModelNew`, and a submodule into a patched one."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

from kernelagent.export.runtime.calls import Calling
from kernelagent.export.runtime.dispatch import Dispatch
from kernelagent.export.runtime.isolation import outside_inference_mode
from kernelagent.export.runtime.program import Program
from kernelagent.export.runtime.state import Blueprint


class Accelerated(nn.Module):
    """Stands before the reference's class among the bases, so the weights and `super().forward` are the reference's."""

    raise_on_fallback = False
    """Raise `Unverified` where the reference would run."""

    _exported: ClassVar[Program]
    _exported_calling: ClassVar[Calling]
    _exported_prefix: ClassVar[str] = ""
    """What the task's `Model` puts before the names of these weights."""
    _exported_dispatch: Dispatch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The guards take the place of `Module.__call__` where that has nothing to do, and cost about as much."""
        if not is_dynamo_compiling() and get_eval_frame_callback() is None:
            dispatch = self._exported_dispatch
            if not any(dispatch.detours) and (output := dispatch.shortcut(self, args, kwargs)) is not NotImplemented:
                return output
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = NotImplemented if torch.compiler.is_exporting() else self._exported_dispatch(self, args, kwargs)
        return super().forward(*args, **kwargs) if output is NotImplemented else output

    def _exported_reference(self) -> Callable[..., Any]:
        return super().forward

    def _exported_detours(self) -> tuple[object, ...]:
        """Backward hooks are not among them, since a shortcut is taken only without gradients."""
        is_plain = (
            getattr(self.forward, "__code__", None) is Accelerated.forward.__code__
            and getattr(super().__call__, "__func__", None) is nn.Module.__call__
            and self._compiled_call_impl is None
        )
        everywhere = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        return (self._forward_hooks, self._forward_pre_hooks, *everywhere) if is_plain else (True,)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._exported_forget()
        with outside_inference_mode():
            return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._exported_forget()
        super()._load_from_state_dict(*args, **kwargs)

    def _exported_forget(self) -> None:
        # There is none yet if `Model` moves or loads itself in its constructor.
        if dispatch := vars(self).get("_exported_dispatch"):
            dispatch.forget()


class DropIn(Accelerated):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        program, users_dtype = self._exported, torch.get_default_dtype()
        with outside_inference_mode():
            arguments = copy.deepcopy((args, kwargs)) if program.takes(args, kwargs) else None
            torch.set_default_dtype(users_dtype if program.default_dtype == torch.float32 else program.default_dtype)
            try:
                super().__init__(*args, **kwargs)
            finally:
                torch.set_default_dtype(users_dtype)
        objection = None if arguments else "its constructor's arguments are not the verified ones"
        self._exported_dispatch = Dispatch(Blueprint.of(self), arguments, objection)
