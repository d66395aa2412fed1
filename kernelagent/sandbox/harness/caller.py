"""The one way in which baselines and candidates are called and timed."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import dense_strides, footprint
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.protocol import Turn
from kernelagent.sandbox.harness.values import Inputs, Outputs, flatten

Model = Callable[..., Any]

REHEARSAL_MS = 1.5
_TAIL = 64


class Result(NamedTuple):
    outputs: Outputs
    delivered: Outputs
    """Their copies, made as the call ended."""
    nanoseconds: int


class Caller:
    def __init__(self, hardware: Hardware) -> None:
        """Binds the clock and the device's functions now, before a candidate could replace them."""
        self._hardware = hardware
        self._bound = hardware.flush, hardware.synchronize, time.perf_counter_ns
        self._copy = torch._C.TensorBase.copy_
        self.calling = False

    def time(self, model: Model, arguments: list[Any]) -> tuple[Any, int]:
        """The output, and the nanoseconds that a caller waits for it: on all streams, launches included."""
        flush, synchronize, clock = self._bound
        flush()
        synchronize()
        self.calling = True
        start = clock()
        output = model(*arguments)
        synchronize()
        nanoseconds = clock() - start
        self.calling = False
        return output, nanoseconds

    def take_turn(
        self, model: Model, turn: Turn, batch: list[Inputs], places: list[Outputs], rehearsal: Inputs | None
    ) -> list[Result]:
        arguments = [inputs.arguments() for inputs in batch]
        call = self._timed if turn.timed else self._untimed
        with _undisturbed(turn.core):
            if rehearsal:
                self._rehearse(model, rehearsal)
            results = [call(model, *each) for each in zip(arguments, places, strict=True)]
            self._bound[1]()
        return results

    def _rehearse(self, model: Model, inputs: Inputs) -> None:
        """A process that has just woken takes about twice as long over a short call."""
        clock = self._bound[2]
        end = clock() + REHEARSAL_MS * 1e6
        while clock() < end:
            self.time(model, inputs.map(lambda _, tensor: tensor.detach()).arguments())

    def _timed(self, model: Model, arguments: list[Any], places: Outputs) -> Result:
        return self._result(*self.time(model, arguments), places)

    def _untimed(self, model: Model, arguments: list[Any], places: Outputs) -> Result:
        """On poisoned memory; and the outputs are read as a caller would read them, without waiting for the device."""
        with self._hardware.poisoned([place.nbytes for place in places.values()]):
            self.calling = True
            output = model(*arguments)
            self.calling = False
        return self._result(output, 1, places)

    def _result(self, output: Any, nanoseconds: int, places: Outputs) -> Result:
        outputs = flatten(output, self._hardware.device)
        delivered = {name: self._deliver(tensor, places.get(name)) for name, tensor in outputs.items()}
        return Result(outputs, delivered, nanoseconds)

    def _deliver(self, output: Tensor, place: Tensor | None) -> Tensor:
        """The copy; or the output itself, if there is no place of its kind."""
        if place is None or (output.shape, output.dtype, output.device) != (place.shape, place.dtype, place.device):
            return output
        place = place.as_strided(place.shape, dense_strides(output))
        if output.is_cpu and output.stride() == place.stride() and output.numel() > _TAIL:
            # The end first: a thread that is still filling the output could stay ahead of a copy from the start.
            self._copy(footprint(place)[-_TAIL:], footprint(output)[-_TAIL:])
            self._copy(footprint(place)[:-_TAIL], footprint(output)[:-_TAIL])
        else:
            self._copy(place, output)
        return place


@contextmanager
def _undisturbed(core: int | None) -> Iterator[None]:
    """No garbage collection; and, if a core is given, both sides launch from that one, since cores differ."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores if core is None else {core})
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        os.sched_setaffinity(0, cores)
