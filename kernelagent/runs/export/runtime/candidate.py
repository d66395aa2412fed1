"""The candidate, made from a model's weights as they stand."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.runs.export.runtime.building import careful_builds
from kernelagent.runs.export.runtime.facts import Layout, same_strides
from kernelagent.runs.export.runtime.inputs import tensors_in
from kernelagent.runs.export.runtime.isolation import isolated, outside_inference_mode
from kernelagent.runs.export.runtime.program import Program
from kernelagent.sandbox.harness.modules import OnDevice
from kernelagent.sandbox.harness.values import leaves
from kernelagent.sandbox.worker.candidate import _SkipLargeFills
from kernelagent.sandbox.worker.weights import gather, load_weights


class Candidate:
    def __init__(self, program: Program, model: nn.Module, arguments: Any, device: torch.device) -> None:
        self._outputs, self._device = program.verified.outputs, device
        args, kwargs = copy.deepcopy(arguments)
        with isolated(), careful_builds(device), outside_inference_mode(), torch.no_grad():
            torch.set_default_dtype(program.default_dtype)
            with OnDevice(device):
                module = program.package.run("__candidate__", program.candidate)
                with _SkipLargeFills():
                    self._module = module.ModelNew(*args, **kwargs)
            self._module.to(device)
            self._module.train(program.verified.mode == "train")
            # Cloned, since the candidate's hooks may keep or change what they are given.
            stored, loose = ({name: x.to(device, copy=True) for name, x in part.items()} for part in gather(model))
            load_weights(self._module, (stored, loose))
        program.builds += 1
        self.run: Callable[..., Any] = self._run_first

    def _run_first(self, *args: Any) -> Any:
        """It may build now. It also shows whether the outputs need another layout, which most never do."""
        with careful_builds(self._device):
            output = self._module(*args)
        relaid = _with_strides(output, self._outputs)
        self.run = _shortest_call(self._module) if relaid is output else self._run_and_relay
        return relaid

    def _run_and_relay(self, *args: Any) -> Any:
        return _with_strides(self._module(*args), self._outputs)


def _shortest_call(module: nn.Module) -> Callable[..., Any]:
    """The caller has paid for one `Module.__call__` already."""
    is_plain = type(module).__call__ is nn.Module.__call__ and module._compiled_call_impl is None
    return module.forward if is_plain and not (module._forward_hooks or module._forward_pre_hooks) else module


def _with_strides(output: Any, layouts: dict[str, Layout]) -> Any:
    """The judge compares values, but a caller's `view` depends on the reference's strides too."""
    tensors = {name: leaf for name, leaf in leaves(output, "output") if isinstance(leaf, Tensor)}
    relaid = {id(x): _relaid(x, layouts[name]) if name in layouts else x for name, x in tensors.items()}
    if all(relaid[id(x)] is x for x in tensors.values()):
        return output
    return copy.deepcopy(output, relaid)


def _relaid(tensor: Tensor, layout: Layout) -> Tensor:
    shape, strides = list(tensor.shape), layout.strides
    if strides is None or shape != layout.shape or list(tensor.stride()) == strides:
        return tensor
    if same_strides(shape, list(tensor.stride()), strides):
        return tensor.as_strided(shape, strides)
    # An expanded axis can be written only once.
    once = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result = tensor.new_empty_strided(shape, strides)
    result[once].copy_(tensor[once])
    return result


def agrees(candidate: Candidate, reference: Callable[..., Any], args: tuple[Any, ...], tolerance: float) -> bool:
    """A rough comparison, which finds weights that an extension has kept in static variables."""

    def on_copies(function: Callable[..., Any]) -> list[Tensor]:
        copies = {id(tensor): copy.deepcopy(tensor.detach()) for tensor in tensors_in(args)}
        found = dict(leaves(function(*copy.deepcopy(args, copies)), ""))
        return [found[name] for name in sorted(found) if isinstance(found[name], Tensor)]

    for got, wanted in zip(on_copies(candidate.run), on_copies(reference), strict=True):
        if wanted.is_floating_point() or wanted.is_complex():
            wide = torch.promote_types(wanted.dtype, torch.float32)
            got, wanted = (x.to(wide).nan_to_num(0, 0, 0) for x in (got, wanted))
            if torch.dist(got, wanted) > max(10 * tolerance, 1e-3) * torch.linalg.vector_norm(wanted):
                return False
        elif (got != wanted).sum() > 1 + wanted.numel() // 20:  # Ties may fall either way.
            return False
    return True
