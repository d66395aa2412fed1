"""What one checked and timed call is. The reference, the baselines and a candidate all take the same step.

A step depends on its input tensors alone, so that checks, graphs and clocks need not know what kind it is. After
forward's own tensors come the module's state, which is put in before the call and taken out after it, and then the
upstream gradients. The gradients are more outputs.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.protocol import GRADIENT, Terms
from kernelagent.sandbox.harness.strides import restrided
from kernelagent.sandbox.harness.values import Inputs, Named, Outputs, leaves
from kernelagent.sandbox.harness.weights import gather

Model = Callable[..., Any]


class Steppable(Protocol):
    terms: Terms

    def on(self, inputs: Inputs) -> AbstractContextManager[Callable[[], Any]]:
        """Gives the call, to be made once. All that is no part of its time happens before and after it."""


class Pass(NamedTuple):
    """A forward pass that awaits its backward pass."""

    returned: Named
    roots: list[Tensor]
    upstream: list[Tensor]


class Step:
    def __init__(self, module: nn.Module, terms: Terms, places: dict[str, str] | None = None) -> None:
        """`places` are a candidate's `sources`. What has no place there is neither updated nor given a gradient."""
        self.module, self.terms = module, terms
        self.forward: Model = module
        own = {name: place for place, name in (places or {}).items()}
        own = {name: name for name in [*terms.state, *terms.weight_gradients]} if places is None else own
        self._state = {name: _finder(module, own[name]) for name in terms.state if name in own}
        parameters = dict(module.named_parameters(remove_duplicate=False)) if terms.backward else {}
        self.weights = {GRADIENT + name: parameters.get(own.get(name, "")) for name in terms.weight_gradients}
        for weight in [parameters[place] for place in places or () if place in parameters]:
            weight.requires_grad_(any(weight is wanted for wanted in self.weights.values()))

    def through(self, forward: Model) -> Self:
        """With something else in the module's place that works on its tensors, such as its compiled form."""
        step = copy.copy(self)
        step.forward = forward
        return step

    @contextmanager
    def on(self, inputs: Inputs) -> Iterator[Callable[[], Any]]:
        with self.holding(inputs):
            if self.terms.backward:
                yield partial(self._both_passes, *self.differentiable(inputs), inputs)
            else:
                yield partial(self.cast if self.terms.autocast else self.forward, *inputs.arguments())

    @contextmanager
    def holding(self, inputs: Inputs) -> Iterator[None]:
        """The module has these inputs' state inside, and they get what it has afterwards."""
        carried = self.terms.carried(len(inputs.tensors)).items()
        pairs = [(inputs.tensors[index], self._state[name]) for index, name in carried if name in self._state]
        for given, find in pairs:
            find().data.copy_(given.view(find().shape))  # No version is counted, which a backward pass would mind.
        yield
        for given, find in pairs:
            given.copy_(find().detach().reshape(given.shape))

    def holds(self, tensor: Tensor) -> bool:
        """Whether it is a view of the module's state, which the next call changes."""
        return any(tensor.untyped_storage() is find().untyped_storage() for find in self._state.values())

    def differentiable(self, inputs: Inputs, frozen: Collection[str] = ()) -> tuple[list[Any], Outputs]:
        """Forward's arguments, and those of their tensors that need a gradient, by its name."""
        own = inputs.map(lambda _, tensor: tensor.detach())
        indices = {GRADIENT + name: index for name, index in self.terms.input_gradients.items()}
        wanted = {name: own.tensors[index].requires_grad_() for name, index in indices.items() if name not in frozen}
        return own.arguments(), wanted

    def forward_pass(self, arguments: list[Any], inputs: Inputs) -> Pass:
        with torch.enable_grad():
            found = Pass(Named(leaves(self.cast(*arguments), "output")), [], [])
        upstream = {name: inputs.tensors[index] for index, name in self.terms.given(len(inputs.tensors)).items()}
        for name, value in found.returned.items():
            if isinstance(value, Tensor) and value.requires_grad:
                found.returned[name] = value.detach()
                if name in upstream:
                    _require_shape(name, value, upstream[name])
                    found.roots.append(value)
                    found.upstream.append(upstream[name])
        return found

    def cast(self, *arguments: Any) -> Any:
        """Forward, under the task's autocast."""
        cast = self.terms.autocast
        with torch.autocast(self.terms.kind, getattr(torch, cast)) if cast else nullcontext():
            return self.forward(*arguments)

    def _both_passes(self, arguments: list[Any], wanted: Outputs, inputs: Inputs) -> Named:
        returned, roots, upstream = self.forward_pass(arguments, inputs)
        wanted = wanted | {name: weight for name, weight in self.weights.items() if weight is not None}
        found: Any = [None] * len(wanted)
        if roots and wanted:
            # In this thread, whose core, cuDNN plans and cuBLAS handle are the ones that were chosen.
            with torch.autograd.set_multithreading_enabled(False):
                found = torch.autograd.grad(roots, [*wanted.values()], upstream, allow_unused=True)
        for (name, tensor), gradient in zip(wanted.items(), found, strict=True):
            if name in self.weights and gradient is not None and gradient.layout == torch.strided:
                gradient = restrided(gradient, list(tensor.stride()))  # As it is on its way into `.grad`.
            returned[name] = or_zeros(gradient, tensor)
        return returned


def or_zeros(gradient: Tensor | None, tensor: Tensor) -> Tensor:
    """No gradient is as good as one of zeros."""
    return tensor.new_zeros(()).expand(tensor.shape) if gradient is None else gradient


def disposable(inputs: Inputs, terms: Terms) -> Inputs:
    """A call on these leaves `inputs` fit for another, even if it writes to a cache and advances its length."""
    written = terms.written(len(inputs.tensors))
    return inputs.map(lambda index, tensor: exact_copy(tensor) if index in written else tensor.detach())


def afresh(step: Steppable, inputs: Inputs) -> AbstractContextManager[Callable[[], Any]]:
    return step.on(disposable(inputs, step.terms))


def written_outputs(inputs: Inputs, terms: Terms) -> Outputs:
    """What a call has left in the tensors that it may write to, with any gaps between their elements."""
    return {name: footprint(inputs.tensors[index]) for index, name in terms.written(len(inputs.tensors)).items()}


def _finder(module: nn.Module, name: str) -> Callable[[], Tensor]:
    """Forward may assign a new tensor to a buffer. No code of the module's runs here, since no clock does."""
    if name.endswith("]"):
        item = gather(module)[1][name]
        return lambda: item
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    table: Any = next(each for each in (owner._buffers, owner._parameters, vars(owner)) if key in each)
    return partial(table.__getitem__, key)


def _require_shape(name: str, output: Tensor, upstream: Tensor) -> None:
    if output.shape != upstream.shape:
        raise ValueError(
            f"{name} has shape {list(output.shape)}, and its upstream gradient {list(upstream.shape)}. "
            "It must have the reference's shape, which must follow from the inputs' shapes alone."
        )
