"""Examines a call in full, and makes the candidate when it is needed."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from kernelagent.export.runtime.candidate import Candidate
from kernelagent.export.runtime.facts import Layout, Unverified
from kernelagent.export.runtime.inputs import outline, require_twins, tensors_in, verified_layouts
from kernelagent.export.runtime.matching import matcher_of
from kernelagent.export.runtime.program import Program
from kernelagent.export.runtime.reads import read_in_call
from kernelagent.export.runtime.shortcut import Shortcut, ShortcutWriter, no_shortcut
from kernelagent.export.runtime.state import Watch, named_state, state_objection, unlike_settings, weight_devices
from kernelagent.export.runtime.streams import default_stream, on_default_stream

_KEPT_OUTLINES = 1024


class Session:
    """What holds for as long as the model does not change."""

    def __init__(self, model: Any, dispatch: Any) -> None:
        self.model, self.dispatch = model, dispatch
        self.program: Program = model._exported
        self.watch, self.devices = Watch(model), weight_devices(model)
        self.objection = dispatch.objection or state_objection(model, dispatch.blueprint)
        self.unlike = [] if self.objection else unlike_settings(model, dispatch.blueprint)
        self.device = torch.device("cpu")
        # The judge saw a first `ModelNew`, but not other values in its buffers, nor the classes around its output.
        is_simple = list(self.program.verified.outputs) == ["output"] and not list(model.buffers())
        self.compared_at = 1 if dispatch.arguments and is_simple else 0
        """The program's `builds` when the candidate was last known to be right."""
        self.made_in_inference = False
        self._drop_candidate()

    def _drop_candidate(self) -> None:
        self.candidate: Candidate | None = None
        self.runs: dict[object, Callable[..., Any]] = {}
        """How to call the candidate, by the outline of a call that it has had."""
        self.shortcuts: dict[object, Shortcut] = {}
        """For the calls that came more than once."""
        self.shortcut: Shortcut = no_shortcut
        """The last one used."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.objection:
            raise Unverified(self.objection)
        if torch.is_grad_enabled():
            if any(tensor.requires_grad for tensor in self.watch.tensors + tensors_in((args, kwargs))):
                self._drop_candidate()  # A fused optimizer's step may follow, which leaves no trace on the weights.
                raise Unverified("gradients are needed (use torch.no_grad())")
            with torch.no_grad():
                output = self.shortcut(self.model, args, kwargs)
                return self._examine(args, kwargs) if output is NotImplemented else output
        return self._examine(args, kwargs)

    def _examine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(self.program.verified.device):
            raise Unverified("autocast is on")
        inputs = self.model._exported_calling.inputs(args, kwargs)
        key, layouts = self._accept(inputs)
        if self.made_in_inference and not torch.is_inference_mode_enabled():
            self._drop_candidate()  # Buffers that it made on its first call can no longer be written.
        is_at_home = self.device.type != "cuda" or on_default_stream(self.device.index)
        if self.candidate and self.compared_at == self.program.builds and is_at_home:
            self.shortcut = self.shortcuts.get(key, no_shortcut)
            if (output := self.shortcut(self.model, args, kwargs)) is not NotImplemented:
                return output
            # No shortcut is taken under a dispatch mode, even a harmless one such as a FLOP counter.
            if key in self.runs and not torch._C._len_torch_dispatch_stack():
                self.shortcut = self._write_shortcut(args, kwargs, self.runs[key], inputs)
                _remember(self.shortcuts, key, self.shortcut)
            return self._run(self.candidate, inputs, key, layouts)
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unverified("a CUDA graph is being captured, which would miss launches on the default stream")
        with default_stream(self.device) as results:
            candidate = self.candidate = self.candidate or self._make(inputs)
            if self.compared_at != self.program.builds:
                self._compare(candidate, inputs, (args, kwargs))
            output = self._run(candidate, inputs, key, layouts)
            results += tensors_in(output)
        return output

    def _accept(self, inputs: tuple[Any, ...]) -> tuple[object, dict[str, Layout]]:
        program, dtype = self.program, torch.get_default_dtype()
        if len(self.devices) > 1:
            raise Unverified("the weights are on several devices")
        if dtype not in (program.default_dtype, torch.float32):
            raise Unverified(f"the default dtype is {dtype}")
        require_twins(program, inputs)
        devices = self.devices or [tensor.device for tensor in tensors_in(inputs)]
        device = devices[0] if devices else torch.empty(0, device=program.verified.device).device
        key = (device, *map(outline, inputs))
        if (layouts := program.accepted.get(key)) is None:
            layouts = verified_layouts(program, inputs, device)
            _remember(program.accepted, key, layouts)
        if self.unlike and key not in self.runs:
            self._require_unread(key, inputs)
        if device != self.device:
            self.device = device
            self._drop_candidate()
        return key, layouts

    def _require_unread(self, key: object, inputs: tuple[Any, ...]) -> None:
        """A padding value, say, is read at some sizes only."""
        matcher, child = matcher_of(self.program), self.model._exported_prefix.removesuffix(".")
        if key not in matcher.probed:
            _remember(matcher.probed, key, read_in_call(self.program, matcher.model, inputs))
        if difference := matcher.read_difference(self.model, child, self.unlike, matcher.probed[key]):
            raise Unverified(f"{difference}, which may matter at this size")

    def _run(self, candidate: Candidate, inputs: tuple[Any, ...], key: object, layouts: dict[str, Layout]) -> Any:
        if run := self.runs.get(key):
            return run(*inputs)
        output, run = candidate.first_call(inputs, layouts)
        _remember(self.runs, key, run)
        return output

    def _write_shortcut(self, args: Any, kwargs: Any, run: Callable[..., Any], inputs: tuple[Any, ...]) -> Shortcut:
        writer = ShortcutWriter(self.model, args, kwargs)
        if self.device.type == "cuda":
            writer.require_default_stream(self.device.index)
        return writer.write(self.program, self.watch, run, inputs, self.dispatch.forget)

    def _make(self, inputs: tuple[Any, ...]) -> Candidate:
        program, extensions = self.program, self.dispatch.extensions
        arguments: Any = self.dispatch.arguments or (program.init_arguments(), {})
        self.made_in_inference = torch.is_inference_mode_enabled()
        candidate = Candidate(program, named_state(self.model), arguments, self.device, extensions)
        if candidate.can_share(inputs):
            return candidate
        program.rewrites_weights = True
        extensions.clear()  # They may have noted that the weights are folded.
        return self._make(inputs)

    def _compare(self, candidate: Candidate, inputs: tuple[Any, ...], call: tuple[Any, Any]) -> None:
        model = self.model
        statistics = [(buffer, buffer.clone()) for buffer in model.buffers() if model.training]
        with contextlib.suppress(torch.OutOfMemoryError):
            if not candidate.agrees(inputs, model._exported_reference(), call):
                self.objection = "the candidate disagrees with it; it may rely on other weights than these"
        for buffer, before in statistics:
            buffer.copy_(before)
        self.watch, self.compared_at = Watch(model), self.program.builds
        if self.objection:
            raise Unverified(self.objection)


def _remember(memory: dict[object, Any], key: object, value: Any) -> None:
    if len(memory) >= _KEPT_OUTLINES:
        del memory[next(iter(memory))]
    memory[key] = value
