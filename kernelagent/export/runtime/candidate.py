"""The candidate, made from a model's weights as they stand."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.export.runtime.building import careful_builds
from kernelagent.export.runtime.facts import Layout
from kernelagent.export.runtime.inputs import tensors_in
from kernelagent.export.runtime.isolation import outside_inference_mode
from kernelagent.export.runtime.outputs import Nesting, nested_as, nesting_of, with_strides
from kernelagent.export.runtime.program import Program
from kernelagent.export.runtime.sharing import is_left_alone, share_weights
from kernelagent.sandbox.harness.modules import cast_model
from kernelagent.sandbox.harness.values import leaves
from kernelagent.sandbox.harness.weights import State, load_weights
from kernelagent.sandbox.worker.candidate import _SkipLargeFills


class Candidate:
    """Each runs the candidate's file afresh, so that no two layers share its globals."""

    def __init__(
        self, program: Program, state: State, arguments: Any, device: torch.device, extensions: dict[str, Any]
    ) -> None:
        self._program, self._device, self._extensions = program, device, extensions
        self._nesting: Nesting | None = None
        """That of the reference's output, if the candidate's differs."""
        args, kwargs = copy.deepcopy(arguments)
        with program.as_judged(device), careful_builds(device, extensions), outside_inference_mode(), torch.no_grad():
            module = program.package.run("__candidate__", program.candidate)
            with _SkipLargeFills():
                self._module = module.ModelNew(*args, **kwargs)
            self._module.to(device)
            cast_model(self._module, program.verified.dtype)
            self._module.train(program.verified.mode == "train")
            # Cloned, since the candidate's hooks may keep or change what they are given.
            stored, loose = ({name: x.to(device, copy=True) for name, x in part.items()} for part in state)
            load_weights(self._module, (stored, loose))
            self._shared = [] if program.rewrites_weights else share_weights(self._module, state[0] | state[1])
        program.builds += 1

    def can_share(self, args: tuple[Any, ...]) -> bool:
        """Tries a call. If that wrote to the model's weights, they are put back and this candidate is spoilt."""
        keeps_inputs = self._program.verified.keeps_inputs
        return not self._shared or is_left_alone(self._shared, lambda: self(*(args if keeps_inputs else _copied(args))))

    def __call__(self, *args: Any) -> Any:
        """For its first call at a size, when it may build."""
        with careful_builds(self._device, self._extensions):
            return self._module(*args)

    def first_call(self, args: tuple[Any, ...], layouts: dict[str, Layout]) -> tuple[Any, Callable[..., Any]]:
        """The output, and the quickest function for further calls like this one. Most need no other strides."""
        output = self(*args)
        module = self._module
        if self._nesting or with_strides(output, layouts) is not output:
            return self._conformed(output, layouts), lambda *args: self._conformed(module(*args), layouts)
        is_plain = type(module).__call__ is nn.Module.__call__ and module._compiled_call_impl is None
        has_hooks = module._forward_hooks or module._forward_pre_hooks
        return output, module.forward if is_plain and not has_hooks else module

    def _conformed(self, output: Any, layouts: dict[str, Layout]) -> Any:
        output = with_strides(output, layouts)
        return nested_as(self._nesting, dict(leaves(output, "output"))) if self._nesting else output

    def agrees(self, args: tuple[Any, ...], reference: Callable[..., Any], call: tuple[Any, Any]) -> bool:
        """A rough comparison, which finds weights that an extension has kept in static variables."""
        given, kwargs = _copied(call)
        own, expected = self(*_copied(args)), reference(*given, **kwargs)
        self._nesting = nesting if (nesting := nesting_of(expected)) != nesting_of(own) else None
        pairs = zip(_in_order(own), _in_order(expected), strict=True)
        return all(_is_near(got, wanted, self._program.verified.tolerance) for got, wanted in pairs)


def _copied(value: Any) -> Any:
    return copy.deepcopy(value, {id(tensor): copy.deepcopy(tensor.detach()) for tensor in tensors_in(value)})


def _in_order(output: Any) -> list[Tensor]:
    found = dict(leaves(output, ""))
    return [found[name] for name in sorted(found) if isinstance(found[name], Tensor)]


def _is_near(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return bool((got != wanted).sum() <= 1 + wanted.numel() // 20)  # Ties may fall either way.
    wide = torch.promote_types(wanted.dtype, torch.float32)
    got, wanted = (x.to(wide).nan_to_num(0, 0, 0) for x in (got, wanted))
    return not torch.dist(got, wanted) > max(10 * tolerance, 1e-3) * torch.linalg.vector_norm(wanted)
