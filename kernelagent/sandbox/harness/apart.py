"""A step whose two passes lie apart, as in a training loop. It is checked, and never timed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from kernelagent.sandbox.harness.protocol import Passes
from kernelagent.sandbox.harness.step import Pass, Step, or_zeros
from kernelagent.sandbox.harness.values import Inputs, Named


class Apart:
    def __init__(self, step: Step, passes: Passes, other: Inputs | None, between: Callable[[], None]) -> None:
        """`other` are the inputs of a second call. `between` runs once all forward passes have returned."""
        self.terms, self._step, self._passes, self._other, self._between = step.terms, step, passes, other, between

    def on(self, inputs: Inputs) -> AbstractContextManager[Callable[[], Any]]:
        return nullcontext(partial(self._call, inputs))

    def _call(self, inputs: Inputs) -> Named:
        weights, frozen = self._step.weights, self._passes.frozen
        for name, weight in weights.items():
            weight.requires_grad_(name not in frozen)
        try:
            before = self._other_pass("before")
            own = self._forward(inputs)
            after = self._other_pass("after")
            self._between()
            for each in (own, *before, *after):
                if names := [name for name in each.roots if name not in self._passes.unused]:
                    torch.autograd.backward([each.roots[n] for n in names], [each.upstream[n] for n in names])
            wanted = {name: tensor for name, tensor in own.wanted.items() if name not in frozen}
            return Named(own.returned | {name: or_zeros(tensor.grad, tensor) for name, tensor in wanted.items()})
        finally:
            for weight in weights.values():
                weight.requires_grad_().grad = None

    def _other_pass(self, when: str) -> list[Pass]:
        return [self._forward(self._other)] if self._other and self._passes.other == when else []

    def _forward(self, inputs: Inputs) -> Pass:
        with self._step.holding(inputs):
            return self._step.forward_pass(inputs, self._passes.frozen)()
