"""Decides, call by call, between the candidate and the reference."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kernelagent.runs.export.runtime.candidate import Candidate, agrees
from kernelagent.runs.export.runtime.inputs import input_objection, outline, positional, tensors_in
from kernelagent.runs.export.runtime.program import Program
from kernelagent.runs.export.runtime.state import Watch, blueprint, state_objection, weight_devices
from kernelagent.runs.export.runtime.streams import default_stream, on_default_stream

# The candidate was verified one call at a time, and its extension is shared by all its instances.
_ONE_AT_A_TIME = threading.RLock()


class Unverified(Exception):
    """Why the reference has to take this call."""


class Dispatch:
    """What one model keeps for as long as it lives. It can be copied and pickled."""

    def __init__(self, model: nn.Module, arguments: Any) -> None:
        self.arguments = arguments
        """The constructor's; None if they are not the verified ones."""
        self.blueprint = blueprint(model)
        self.warned = False
        self.session: Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"session": None}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any] | None:
        """The candidate's output, alone in a tuple; None if the reference has to take this call."""
        with _ONE_AT_A_TIME:
            session = self.session
            if session is None or session.owner != id(model) or not session.watch.unchanged():
                session = self.session = Session(model._exported, model, self.arguments, self.blueprint)
            try:
                return (session.call(model, args, kwargs),)
            except Unverified as reason:
                if not self.warned:
                    self.warned = True
                    warnings.warn(f"ModelNew falls back to the PyTorch reference: {reason}.", stacklevel=6)
                return None


class Session:
    """What holds for as long as the model does not change."""

    def __init__(self, program: Program, model: nn.Module, arguments: Any, original: dict[str, object]) -> None:
        self.program, self.arguments, self.owner = program, arguments, id(model)
        self.watch = Watch(model)
        self.devices = weight_devices(model)
        self.objection = state_objection(model, original, program.verified)
        if self.arguments is None:
            self.objection = "its constructor's arguments are not the verified ones"
        elif getattr(model, "_is_replica", False):
            self.objection = "it is a replica in DataParallel"
        self.candidate: Candidate | None = None
        self.accepted: list[object] | None = None
        """The outline of the last call that was accepted."""
        self.device, self.gpu = torch.device("cpu"), -1
        self.compared_at = 1
        """The program's `builds` when the candidate was last known to be right. The first is as the judge saw it."""
        self.made_in_inference = False

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.objection:
            raise Unverified(self.objection)
        if torch.is_grad_enabled():
            if any(tensor.requires_grad for tensor in self.watch.tensors + tensors_in((args, kwargs))):
                self.candidate = None  # A fused optimizer's step may follow, which leaves no trace on the weights.
                raise Unverified("gradients are needed (use torch.no_grad())")
            with torch.no_grad():
                return self.call(model, args, kwargs)
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(self.program.verified.device):
            raise Unverified("autocast is on")
        if torch._C._is_tracing():
            raise Unverified("it is being traced")
        if kwargs or [torch.get_default_dtype(), *map(outline, args)] != self.accepted:
            args = self._accept(args, kwargs)
        if self.made_in_inference and not torch.is_inference_mode_enabled():
            self.candidate = None  # Buffers that it made on its first call can no longer be written.
        ready = self.compared_at == self.program.builds and (self.gpu < 0 or on_default_stream(self.gpu))
        if self.candidate and ready:
            return self.candidate.run(*args)
        return self._call_with_care(model, args)

    def _accept(self, given: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if (args := positional(self.program, given, kwargs)) is None:
            raise Unverified(f"it was given {', '.join(kwargs)}")
        seen = [torch.get_default_dtype(), *map(outline, args)]
        if seen == self.accepted:
            return args
        devices = [*self.devices, *(tensor.device for tensor in tensors_in(args))]
        device = devices[0] if devices else torch.empty(0, device=self.program.verified.device).device
        if len(self.devices) > 1:
            raise Unverified("the weights are on several devices")
        if seen[0] != self.program.default_dtype and seen[0] != torch.float32:
            raise Unverified(f"the default dtype is {seen[0]}")
        if objection := input_objection(self.program, args, device):
            raise Unverified(objection)
        if device != self.device:
            self.candidate = None
        self.accepted, self.device, self.gpu = seen, device, device.index if device.type == "cuda" else -1
        return args

    def _call_with_care(self, model: Any, args: tuple[Any, ...]) -> Any:
        if self.gpu >= 0 and torch.cuda.is_current_stream_capturing():
            raise Unverified("a CUDA graph is being captured, which would miss launches on the default stream")
        with default_stream(self.device) as results:
            if self.candidate is None:
                self.candidate = Candidate(self.program, model, self.arguments, self.device)
                self.made_in_inference = torch.is_inference_mode_enabled()
            if self.compared_at != self.program.builds:
                self._compare(self.candidate, model, args)
            output = self.candidate.run(*args)
            results += tensors_in(output)
        return output

    def _compare(self, candidate: Candidate, model: Any, args: tuple[Any, ...]) -> None:
        reference: Callable[..., Any] = self.program.task.Model.forward.__get__(model)
        statistics = [(buffer, buffer.clone()) for buffer in model.buffers() if model.training]
        with contextlib.suppress(torch.OutOfMemoryError):
            if not agrees(candidate, reference, args, self.program.verified.tolerance):
                self.objection = "the candidate disagrees with it; its extension may have kept other weights"
        for buffer, before in statistics:
            buffer.copy_(before)
        self.watch, self.compared_at = Watch(model), self.program.builds
        if self.objection:
            raise Unverified(self.objection)
