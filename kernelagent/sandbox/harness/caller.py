"""The one way in which baselines and candidates are called and timed."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import Buffer, dense_strides, footprint
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.memory import peak_memory
from kernelagent.sandbox.harness.protocol import Turn
from kernelagent.sandbox.harness.step import Steppable, afresh
from kernelagent.sandbox.harness.values import Inputs, Outputs, flatten

REHEARSAL_MS = 1.5
_TAIL = 64


class Result(NamedTuple):
    inputs: Inputs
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
        self.peak_bytes = 0
        """What the last untimed call allocated."""

    def time(self, call: Callable[[], Any]) -> tuple[Any, int]:
        """The output, and the nanoseconds that a caller waits for it: on all streams, launches included."""
        flush, synchronize, clock = self._bound
        flush()
        synchronize()
        self.calling = True
        start = clock()
        output = call()
        synchronize()
        nanoseconds = clock() - start
        self.calling = False
        return output, nanoseconds

    def take_turn(self, steps: Sequence[Steppable], turn: Turn, buffer: Buffer, places: list[Outputs]) -> list[Result]:
        """`steps` has one for each of the turn's calls, the rehearsal included."""
        batch, results = [buffer.inputs(call) for call in turn.all_calls], []
        with _undisturbed(turn.core):
            if turn.rehearsal:
                self._rehearse(steps[-1], batch[-1])
            for step, inputs, to in zip(steps, batch, places, strict=False):
                with step.on(inputs) as call:
                    output, nanoseconds = self.time(call) if turn.timed else (self._untimed(call, to), 1)
                    results.append(self._result(inputs, output, nanoseconds, to))
            self._bound[1]()
        return results

    def time_again(self, step: Steppable, inputs: Inputs) -> int:
        """The nanoseconds of a call that leaves these inputs fit for another."""
        with afresh(step, inputs) as call:
            return self.time(call)[1]

    def _rehearse(self, step: Steppable, inputs: Inputs) -> None:
        """A process that has just woken takes about twice as long over a short call."""
        clock = self._bound[2]
        end = clock() + REHEARSAL_MS * 1e6
        while clock() < end:
            self.time_again(step, inputs)

    def _untimed(self, call: Callable[[], Any], places: Outputs) -> Any:
        """On poisoned memory; and the outputs are read as a caller would read them, without waiting for the device."""
        sizes = [place.nbytes for place in places.values()]
        with self._hardware.poisoned(sizes), peak_memory(self._hardware.device) as peak:
            self.calling = True
            output = call()
            self.calling = False
        self.peak_bytes = peak[0]
        return output

    def _result(self, inputs: Inputs, output: Any, nanoseconds: int, places: Outputs) -> Result:
        outputs = flatten(output, self._hardware.device)
        delivered = {name: self._deliver(tensor, places.get(name)) for name, tensor in outputs.items()}
        return Result(inputs, outputs, delivered, nanoseconds)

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
