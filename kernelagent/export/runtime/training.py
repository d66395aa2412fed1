"""The export of a `--backward` run. Other exports do not hold this code.

An eager call runs the candidate under autograd, with the user's parameters in place of its own. A compiled call is two
operators. No formula gives the shapes of what the candidate saves, so the first keeps its autograd graph to itself,
and returns a token by which the second finds it.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.export.runtime.candidates import Instance, Keying, Pool
from kernelagent.export.runtime.facts import Verified
from kernelagent.export.runtime.serving import Export, unshared
from kernelagent.export.runtime.trees import flat, follow, nested
from kernelagent.sandbox.harness.step import or_zeros

_CALL = "Tensor[] tensors, int[] needed, SymInt[] numbers, str unlike, bool strict"
"""The inputs and then the weights; which of them need a gradient; and `loads`, followed by the size."""


class TrainingExport(Export):
    def __init__(self, task: str, helpers: dict[str, str], candidate: str, verified: Verified) -> None:
        super().__init__(task, helpers, candidate, verified)
        reference = self.reference
        own = flat(reference.inputs, "inputs")
        own |= {name: follow(reference.model, x) for name, x in zip(reference.names, reference.steps, strict=True)}
        # A tied weight, or a tensor that is passed twice, has its gradient under one name.
        self.graded = {name: x for name in own for x in verified.gradients if own[x] is own[name]}
        self.names = self.tensors + reference.names
        self.may_repeat = False  # Each call lends its weights.
        self._lent: dict[str, Tensor] = {}  # The weights of the call that holds the lock.
        self._graphs: dict[int, Any] = {}
        self._tokens = itertools.count()

    def gradient_objection(self, inputs: Any, weights: list[Tensor]) -> str | None:
        given = flat(inputs, "inputs") | {name: weights[index] for index, name in enumerate(self.reference.names)}
        for name, value in given.items():
            if isinstance(value, Tensor) and value.requires_grad:
                if name not in self.graded:
                    return f"{name} needs a gradient, which was not verified"
                if self.packs and name in self.reference.names:
                    return f"{name} is being trained, and the candidate keeps packed weights"
        return None

    def serve(self, pool: Pool, inputs: Any, weights: Any, loads: int, unlike: str, keying: Keying | None) -> Any:
        self._lent = {name: x for name, x in zip(self.reference.names, weights, strict=True) if x.requires_grad}
        try:
            return super().serve(pool, inputs, weights, loads, unlike, keying)
        finally:
            self._lent = {}

    def instance(self, weights: dict[str, Tensor], device: torch.device) -> Instance:
        instance = super().instance(weights, device)
        places = {name: (follow(instance.module, steps[:-1]), steps[-1]) for name, steps in instance.places.items()}
        instance.forward = functools.partial(self._under_autograd, instance.forward, places)
        return instance

    def _under_autograd(self, forward: Any, places: dict[str, tuple[nn.Module, str]], *inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*inputs)
        given = {getattr(leaf, "grad_fn", None) for leaf in flat(inputs, "").values()}
        with _lending([(*places[name], weight) for name, weight in self._lent.items() if name in places]):
            leaves = flat(output := forward(*inputs), "output")
        roots = {name: x for name, x in leaves.items() if isinstance(x, Tensor) and x.requires_grad}
        for node in {root.grad_fn for root in roots.values() if root.grad_fn} - given:
            node.register_prehook(functools.partial(_before_backward, self.verified.device, itertools.count()))
        unverified = {name: root.detach() for name, root in roots.items() if name not in self.verified.upstream}
        return nested(self.reference.output, leaves | unverified) if unverified else output

    def _traced_outputs(self, tensors: Any, weights: Any, size: Any, loads: int, unlike: str, strict: bool) -> Any:
        verified, given = self.verified, tensors + weights
        needed = [i for i, name in enumerate(self.names) if name in verified.gradients and given[i].requires_grad]
        if not (needed and torch.is_grad_enabled()):
            return super()._traced_outputs(tensors, weights, size, loads, unlike, strict)
        if "function" in verified.lacks or verified.written or verified.written_inputs:
            return "it is traced with gradients, and writes to a buffer or an input, or is not one autograd Function"
        operator = getattr(torch.ops.kernelagent, f"{verified.operator}_forward").default
        return operator(given, needed, [loads, *size], unlike, strict)

    def _register(self) -> None:
        super()._register()
        name, tags = f"kernelagent::{self.verified.operator}", [torch.Tag.cudagraph_unsafe]
        define: Any = functools.partial(torch.library.custom_op, mutates_args=(), tags=tags)
        schema = f"({_CALL}) -> ({'Tensor, ' * len(self.verified.outputs)}Tensor)"
        forward = define(f"{name}_forward", self._forward, schema=schema)
        forward.register_fake(self._fake_forward)
        forward.register_autograd(self._differentiate, setup_context=self._save)
        schema = f"(Tensor token, Tensor[] upstream, {_CALL}) -> Tensor[]"
        self._backward_operator = define(f"{name}_backward", self._backward, schema=schema)
        self._backward_operator.register_fake(
            lambda token, upstream, tensors, needed, *_: [tensors[i].new_empty(tensors[i].shape) for i in needed]
        )

    def _fake_forward(self, tensors: Any, needed: Any, numbers: Any, *_: Any) -> Any:
        outputs = self._fake(tensors, [], [], numbers[1:])
        return *([outputs] if isinstance(outputs, Tensor) else outputs), torch.empty(1, dtype=torch.int64, device="cpu")

    def _save(self, ctx: Any, inputs: Any, output: Any) -> None:
        tensors, *ctx.call = inputs
        ctx.save_for_backward(output[-1], *tensors)
        names = self.verified.outputs
        ctx.mark_non_differentiable(*(output[i] for i, name in enumerate(names) if name not in self.verified.upstream))

    def _differentiate(self, ctx: Any, *given: Tensor) -> Any:
        token, *tensors = ctx.saved_tensors
        upstream = [given[self.verified.outputs.index(name)] for name in self.verified.upstream]
        found = dict(zip(ctx.call[0], self._backward_operator(token, upstream, tensors, *ctx.call), strict=True))
        return [found.get(index) for index in range(len(tensors))], None, None, None, None

    def _forward(self, tensors: Any, needed: Any, numbers: Any, unlike: str, strict: bool) -> Any:
        outputs, graph = self._record(tensors, needed, numbers, unlike, strict)
        self._graphs[number := next(self._tokens)] = [x.data_ptr() for x in tensors], graph
        token = torch.tensor([number], device="cpu")
        weakref.finalize(token.untyped_storage(), self._graphs.pop, number, None)
        return *outputs, token

    def _record(self, tensors: Any, needed: Any, numbers: Any, *call: Any) -> tuple[Any, Any]:
        """The outputs, and their graph's roots and leaves. A saved output is copied: the compiler may overwrite it."""
        taken, count, (loads, *size) = list(tensors), len(self.tensors), numbers

        def note(tensor: Tensor) -> Tensor:
            taken.append(tensor := tensor.detach())
            return tensor

        with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            own = {name: tensors[i].detach().requires_grad_(i in needed) for i, name in enumerate(self.names)}
            leaves = [own[self.graded.get(name, name)] for name in self.names]
            outputs, layouts = self._outputs(leaves[:count], leaves[count:], tensors[count:], size, loads, *call)
            roots = [outputs[name] for name in self.verified.upstream]
            edges = [torch.autograd.graph.get_gradient_edge(root) if root.requires_grad else None for root in roots]
        returned = [unshared(outputs[name].detach(), layouts[name].strides, taken) for name in self.verified.outputs]
        taken.clear()  # The graph keeps the hook, and should let go of each tensor once it has been used.
        return returned, (edges, [leaves[index] for index in needed])

    def _backward(self, token: Tensor, upstream: Any, tensors: Any, *call: Any) -> list[Tensor]:
        addresses, graph = self._graphs.pop(int(token), (None, None))
        # The graph has been used; or the compiler has made an input anew, and so may have overwritten the saved one.
        if addresses != [x.data_ptr() for x in tensors]:
            graph = self._record(tensors, *call)[1]
        edges, leaves = graph
        roots, given = ([each[i] for i, edge in enumerate(edges) if edge] for each in (edges, upstream))
        with torch.inference_mode(False), torch.autocast(self.verified.device, enabled=False):
            found = torch.autograd.grad(roots, leaves, given, allow_unused=True) if roots else [None] * len(leaves)
        taken = [*upstream, *tensors]
        gradients = [or_zeros(gradient, leaf).to_dense() for gradient, leaf in zip(found, leaves, strict=True)]
        return [unshared(x, torch.empty(x.shape, device="meta").stride(), taken) for x in gradients]


@contextmanager
def _lending(loans: list[tuple[Any, str, Tensor]]) -> Iterator[None]:
    """Puts each weight in the place of that module's parameter. A cast that autocast kept of it would have no graph."""
    owns, was_caching = [getattr(owner, key) for owner, key, _ in loans], torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        for (owner, key, weight), own in zip(loans, owns, strict=True):
            weight = weight if weight.shape == own.shape else weight.view(own.shape)
            is_shared = own.data_ptr() == weight.data_ptr()
            vars(owner)[key] = owner._parameters[key] = weight if is_shared else torch.empty_like(own).copy_(weight)
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        for (owner, key, _), own in zip(loans, owns, strict=True):
            vars(owner)[key] = owner._parameters[key] = own


def _before_backward(device: str, passes: Iterator[int], _: Any) -> None:
    """Autograd can't see into a kernel, which may also have used up what it saved."""
    if torch.is_grad_enabled() or next(passes):
        raise RuntimeError(
            "A kernel's backward pass was verified neither with create_graph=True nor for a second pass through one "
            "graph. Call unpatch(model), or use the task's Model, for this."
        )
    torch.set_autocast_enabled(device, False)  # As it was verified. Autograd puts it back after this node.
