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
    roots: Outputs
    """The outputs that are given a gradient; while the terms name none, all that could be."""
    upstream: Outputs
    wanted: Outputs
    """The inputs and weights that need a gradient, by its name."""


class Step:
    def __init__(self, module: nn.Module, terms: Terms, places: dict[str, str] | None = None) -> None:
        """`places` are a candidate's `sources`. What has no place there is neither updated nor given a gradient."""
        self.module, self.terms = module, terms
        self.forward: Model = module
        own = {name: place for place, name in (places or {}).items()}
        own = {name: name for name in [*terms.state, *terms.weight_gradients]} if places is None else own
        self._state = {name: _finder(module, own[name]) for name in terms.state if name in own}
        parameters = dict(module.named_parameters(remove_duplicate=False)) if terms.backward else {}
        trained = [name for name in terms.weight_gradients if own.get(name) in parameters]
        self.weights: Outputs = {GRADIENT + name: parameters[own[name]] for name in trained}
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
                yield partial(self._both_passes, self.forward_pass(inputs))
            else:
                yield partial(self._cast if self.terms.autocast else self.forward, *inputs.arguments())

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

    def forward_pass(self, inputs: Inputs, frozen: Collection[str] = ()) -> Callable[[], Pass]:
        """Gets it ready. `frozen` names the gradients of inputs that are not needed."""
        own = inputs.map(lambda _, tensor: tensor.detach())
        indices = {GRADIENT + name: index for name, index in self.terms.input_gradients.items()}
        wanted = {name: own.tensors[index].requires_grad_() for name, index in indices.items() if name not in frozen}
        upstream = {name: own.tensors[index] for index, name in self.terms.given(len(own.tensors)).items()}
        return partial(self._forward_pass, own.arguments(), upstream, wanted | self.weights)

    def _forward_pass(self, arguments: list[Any], upstream: Outputs, wanted: Outputs) -> Pass:
        with torch.enable_grad():
            returned = Named(leaves(self._cast(*arguments), "output"))
        roots = {name: leaf for name, leaf in returned.items() if isinstance(leaf, Tensor) and leaf.requires_grad}
        returned |= {name: root.detach() for name, root in roots.items()}
        for name, gradient in upstream.items():
            if name in roots and roots[name].shape != gradient.shape:
                raise ValueError(
                    f"{name} has shape {list(roots[name].shape)}, and its upstream gradient {list(gradient.shape)}. "
                    "It must have the reference's shape, which must follow from the inputs' shapes alone."
                )
        return Pass(
            returned, {name: roots[name] for name in upstream if name in roots} if upstream else roots, upstream, wanted
        )

    def _both_passes(self, forward_pass: Callable[[], Pass]) -> Named:
        returned, roots, upstream, wanted = forward_pass()
        found: Any = [None] * len(wanted)
        if roots and wanted:
            # In this thread, whose core, cuDNN plans and cuBLAS handle are the ones that were chosen.
            with torch.autograd.set_multithreading_enabled(False):
                given = [upstream[name] for name in roots]
                found = torch.autograd.grad([*roots.values()], [*wanted.values()], given, allow_unused=True)
        for (name, tensor), gradient in zip(wanted.items(), found, strict=True):
            if name in self.weights and gradient is not None and gradient.layout == torch.strided:
                gradient = restrided(gradient, list(tensor.stride()))  # As it is on its way into `.grad`.
            returned[name] = or_zeros(gradient, tensor)
        return returned

    def _cast(self, *arguments: Any) -> Any:
        dtype = self.terms.autocast
        with torch.autocast(self.terms.kind, getattr(torch, dtype)) if dtype else nullcontext():
            return self.forward(*arguments)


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
