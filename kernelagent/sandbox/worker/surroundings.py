"""What programs do around a module that a benchmark never does: change its weights, and call it on other streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.sandbox.harness.buffer import footprint
from kernelagent.sandbox.harness.protocol import Delayed
from kernelagent.sandbox.harness.step import Model
from kernelagent.sandbox.harness.weights import State, gather

_DELAY_CYCLES = 40_000_000
"""About 20 ms, which is longer than the host takes to launch a call."""


def write_in_place(model: nn.Module, places: dict[str, str], state: State) -> None:
    """Through `.data`, so that no version is counted. `places` are the `sources` from when it was loaded."""
    own, given = (stored | loose for stored, loose in (gather(model), state))
    for place, name in places.items():
        if place in own and own[place].numel() == given[name].numel():
            value = given[name].reshape(own[place].shape).to(own[place])
            if not torch.equal(own[place], value):  # An expanded tensor cannot be written to.
                own[place].data.copy_(value)


def move_weights(model: nn.Module, places: dict[str, str]) -> None:
    """As `.to()` does. A view or an address that was kept then shows other values."""
    tensors = [tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in places]
    before = [tensor.data for tensor in tensors]
    for tensor in tensors:
        tensor.data = tensor.data.clone()
    for old in before:
        footprint(old).zero_()


@contextmanager
def side_stream() -> Iterator[None]:
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def held_up(model: Model, inputs: list[Tensor], delayed: Delayed) -> Model:
    """Its inputs arrive on the caller's stream just before the call, and one stream is kept busy before that."""

    def call(*arguments: Any) -> Any:
        values = [footprint(tensor).clone() for tensor in inputs]
        for tensor in inputs:
            footprint(tensor).view(torch.uint8).zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.default_stream() if delayed == "default" else None):
            torch.cuda._sleep(_DELAY_CYCLES)
        for tensor, value in zip(inputs, values, strict=True):
            footprint(tensor).copy_(value)
        return model(*arguments)

    return call
