"""Times each operator of one eager call.

This runs in the judge, so it does without PyTorch's profiler: once attached, that slows a process's launches for good,
and would flatter every candidate.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelagent.sandbox.harness.dispatching import EagerMode
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.step import Step, disposable
from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.judge.timing import work
from kernelagent.sandbox.judge.timing.rates import measure
from kernelagent.schema.profile import Floor, Operator, Profile, Rates
from kernelagent.schema.settings import Precision

_LISTED = 30
_SHORT_MS = 50
_HEAD_START_CYCLES = 200_000
"""About 0.1 ms: the GPU spins while Python launches the operator, so that the launch is not in the operator's time."""


class Profiler:
    def __init__(self, hardware: Hardware, precision: Precision, known: Rates | None) -> None:
        self._hardware, self._precision, self._rates = hardware, precision, known

    def run(self, step: Step, inputs: Inputs, *, tf32: bool) -> Profile:
        """The model has been called on such inputs before. `tf32`: cuDNN may be using TF32 for it."""
        self._rates = self._rates or measure(self._hardware)
        first = self._record(step, inputs, self._rates, tf32)
        # The recorder's own start can outweigh a short operator.
        return first if first.busy_ms > _SHORT_MS else self._record(step, inputs, self._rates, tf32)

    def _record(self, step: Step, inputs: Inputs, rates: Rates, tf32: bool) -> Profile:
        inputs, model = disposable(inputs, step.terms), step.module
        recorder = _Recorder(self._hardware, work.Traffic([*inputs.tensors, *model.parameters(), *model.buffers()]))
        with step.on(inputs) as call:
            self._hardware.flush()
            with recorder:
                output = call()
        self._hardware.synchronize()
        operators = _grouped(recorder.steps)
        moved = recorder.traffic.total([*output.values()] if step.terms.backward else output)
        seconds = sum(work.least_seconds(step.arithmetic, self._precision, rates, tf32) for step in recorder.steps)
        return Profile(
            operators=operators[:_LISTED],
            calls=len(recorder.steps),
            busy_ms=sum(operator.ms for operator in operators),
            rates=rates,
            floor=Floor(
                bytes=moved,
                flops=sum(operator.flops for operator in operators),
                memory_ms=1000 * moved / rates.bytes_per_second,
                compute_ms=1000 * seconds,
                call_ms=rates.call_ms,
            ),
        )


class _Step(NamedTuple):
    name: str
    arguments: str
    shapes: list[list[int]]
    arithmetic: work.Arithmetic
    bytes: int
    milliseconds: Callable[[], float]
    """To be called once the device is done."""


class _Recorder(EagerMode):
    def __init__(self, hardware: Hardware, traffic: work.Traffic) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[_Step] = []
        self.traffic = traffic
        self._timed = _timed_on_a_gpu if hardware.device.type == "cuda" else _timed_on_a_cpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or name in work.FREE:
            return func(*args, **kwargs)
        result, milliseconds = self._timed(lambda: func(*args, **kwargs))
        given = work.tensors((args, kwargs))
        moved = self.traffic.add(name, given, work.tensors(result))
        arithmetic = work.arithmetic(func, args, kwargs, result)
        shapes = [list(tensor.shape) for tensor in given[:4]]
        self.steps.append(_Step(name, _described(given), shapes, arithmetic, moved, milliseconds))
        return result


def _timed_on_a_cpu(call: Callable[[], Any]) -> tuple[Any, Callable[[], float]]:
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    return result, lambda: 1000 * seconds


def _timed_on_a_gpu(call: Callable[[], Any]) -> tuple[Any, Callable[[], float]]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    result = call()
    end.record()
    return result, lambda: start.elapsed_time(end)


def _described(tensors: list[Tensor]) -> str:
    shapes = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors[:4]]
    return ", ".join(shapes) + (f" and {len(tensors) - 4} more" if len(tensors) > 4 else "")


def _grouped(steps: list[_Step]) -> list[Operator]:
    groups: dict[tuple[str, str], Operator] = {}
    for step in steps:
        dtype = str(step.arithmetic.dtype).removeprefix("torch.")
        first = Operator(
            name=step.name, arguments=step.arguments, shapes=step.shapes, dtype=dtype, calls=0, ms=0, flops=0, bytes=0
        )
        group = groups.setdefault((step.name, step.arguments), first)
        group.calls += 1
        group.ms += step.milliseconds()
        group.flops += step.arithmetic.flops
        group.bytes += step.bytes
    return sorted(groups.values(), key=lambda group: -group.ms)
