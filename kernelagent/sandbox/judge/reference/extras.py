"""What does a step take beside forward's arguments? The module's state and the upstream gradients, drawn anew too."""

import torch
from torch import Tensor

from kernelagent.sandbox.harness.step import Step, afresh
from kernelagent.sandbox.harness.values import Inputs, leaves
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.inputs.sampler import derive


class Extras:
    def __init__(self, step: Step, device: torch.device) -> None:
        """The step's module has its state as it was made."""
        stored, loose = gather(step.module)
        self._initial = [
            (stored | loose)[name].clone(memory_format=torch.contiguous_format) for name in step.terms.state
        ]
        self._forward, self._names = Step(step.module, step.terms.forward_only()), step.terms.upstream
        self._device = device
        self._outputs: dict[str, list[Tensor]] = {}
        """On the meta device, by the size and the inputs' shapes."""

    def __call__(self, inputs: Inputs, seed: int) -> Inputs:
        generator = torch.Generator(self._device).manual_seed(derive(seed, "extras"))
        inputs = inputs.extended([_state(tensor, generator) for tensor in self._initial])
        return inputs.extended([_upstream(output, generator) for output in self._outputs_on(inputs)])

    def _outputs_on(self, inputs: Inputs) -> list[Tensor]:
        key = repr((inputs.size, [tensor.shape for tensor in inputs.tensors]))
        if self._names and key not in self._outputs:
            with afresh(self._forward, inputs) as call:
                outputs = dict(leaves(call(), "output"))
            self._outputs[key] = [torch.empty_like(outputs[name], device="meta") for name in self._names]
        return self._outputs.get(key, [])


def _state(initial: Tensor, generator: torch.Generator) -> Tensor:
    """An empty cache is filled, or reading the wrong rows would not show. A variance keeps its sign."""
    if not initial.is_floating_point() or initial.itemsize == 1:
        return initial.to(generator.device, copy=True)
    drawn = torch.empty_like(initial, device=generator.device)
    if not initial.any():
        return drawn.normal_(0, 0.5, generator=generator)
    return drawn.uniform_(0.5, 1, generator=generator).mul_(initial.to(drawn))


def _upstream(output: Tensor, generator: torch.Generator) -> Tensor:
    drawn = torch.empty_like(output, device=generator.device).normal_(generator=generator)
    # A loss's sets the scale of every gradient, so it stays clear of zero.
    return drawn.add_(drawn.sgn()) if drawn.numel() == 1 else drawn
