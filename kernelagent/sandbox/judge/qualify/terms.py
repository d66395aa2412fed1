"""Which step does the task take? What forward writes to, and what has a gradient, is found by running it."""

from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.sandbox.harness.protocol import Terms
from kernelagent.sandbox.harness.step import Step
from kernelagent.sandbox.harness.values import Inputs, fingerprint, leaves, same_bits
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.qualify.qualified import tensor_values
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.preparation import Value

_VIEWS = {"View", "UnsafeView", "T", "Transpose", "Permute", "Expand", "Slice", "Select", "Squeeze", "Unsqueeze"}


def find_writes(reference: Reference, inputs: Inputs) -> None:
    """Adds to the reference's terms. The inputs are forward's own, and are spoilt if it writes to them."""
    model, terms = reference.model, reference.terms
    held = _held(model)
    values, versions = {name: tensor.clone() for name, tensor in held.items()}, [t._version for t in held.values()]
    before = [(tensor._version, fingerprint(tensor)) for tensor in inputs.tensors]
    with Step(model, Terms(kind=terms.kind, autocast=terms.autocast)).on(inputs) as call:
        call()
    after = [(tensor._version, fingerprint(tensor)) for tensor in inputs.tensors]
    terms.mutable = sorted({*terms.mutable, *(index for index, was in enumerate(before) if was != after[index])})
    held_now, buffers = _held(model), dict(model.named_buffers())
    for (name, tensor), version in zip(held.items(), versions, strict=True):
        now = held_now.get(name)
        if now is None or (now.shape, now.dtype) != (tensor.shape, tensor.dtype):
            continue  # A table that is made again for a longer input.
        if now.data_ptr() != tensor.data_ptr():
            is_written = name in buffers  # An attribute that is assigned is derived, as under weight_norm.
        else:
            is_written = tensor._version != version or not same_bits(now, values[name])
        if is_written:
            now.copy_(values[name])
            terms.state += [name] * (name not in terms.state)


def find_gradients(reference: Reference, inputs: Inputs) -> list[Value]:
    """Adds to the reference's terms, and returns what eager saves for its backward pass, beside inputs and weights."""
    model, terms, arguments = reference.model, reference.terms, inputs.arguments()
    skipped = _opted_out(getattr(reference.module, "NO_GRADIENT", []), len(arguments))
    for name, index in tensor_names(inputs).items():
        is_new = index not in terms.input_gradients.values()
        if inputs.tensors[index].is_floating_point() and is_new and not name.startswith(skipped):
            if index in terms.mutable:
                raise Unfit(f"forward writes to {name}, which has a gradient. Clone it, or list it in NO_GRADIENT.")
            terms.input_gradients[name] = index
    terms.weight_gradients = [name for name, weight in model.named_parameters() if weight.requires_grad]
    saved: dict[int, tuple[str, Tensor]] = {}

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided and tensor.numel() > 1:
            saved.setdefault(tensor.untyped_storage().data_ptr(), (_maker(tensor.grad_fn), tensor.detach()))

    step, state = Step(model, terms), {name: _held(model)[name].clone() for name in terms.state}
    with torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
        terms.upstream = list(step.forward_pass(inputs)().roots)
    for name, value in state.items():
        _held(model)[name].copy_(value)
    if not terms.upstream:
        raise Unfit("No output depends on an input or a weight that has a gradient, so leave out --backward.")
    stored, loose = gather(model)
    for tensor in (*inputs.tensors, *stored.values(), *loose.values()):
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    largest_first = sorted(saved.values(), key=lambda each: -each[1].nbytes)
    return [value for maker, tensor in largest_first for value in tensor_values({maker: tensor})]


def tensor_names(inputs: Inputs) -> dict[str, int]:
    """Each input tensor's number, by a name such as `inputs[1][0]`."""
    numbers = {id(tensor): index for index, tensor in enumerate(inputs.tensors)}
    return {name: numbers[id(leaf)] for name, leaf in leaves(inputs.arguments(), "inputs") if id(leaf) in numbers}


def _maker(node: Any) -> str:
    """The operator that made a tensor, or that of which it is a view."""
    name: str = node.name().partition("Backward")[0] if node and node.next_functions else "intermediate"
    return _maker(node.next_functions[0][0]) if name in _VIEWS else name


def _held(model: nn.Module) -> dict[str, Tensor]:
    """Its buffers and tensor attributes, each under one name."""
    stored, loose = gather(model)
    found: dict[Any, tuple[str, Tensor]] = {}
    for name, tensor in (stored | loose).items():
        if tensor.layout == torch.strided and tensor.numel() and not tensor.is_quantized:
            found.setdefault((tensor.data_ptr(), tensor.shape), (name, tensor))
    weights = {weight.data_ptr() for weight in model.parameters() if weight.layout == torch.strided}
    return dict(each for (address, _), each in found.items() if address not in weights)


def _opted_out(positions: object, count: int) -> tuple[str, ...]:
    if not isinstance(positions, list | tuple) or not all(type(n) is int and 0 <= n < count for n in positions):
        raise Unfit(
            f"NO_GRADIENT must be a list of positions among forward's {count} arguments, such as [{count - 1}]."
        )
    return tuple(f"inputs[{position}]" for position in positions)
