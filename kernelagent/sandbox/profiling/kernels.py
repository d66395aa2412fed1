"""The process that takes a trace: it calls a model under PyTorch's profiler, and looks at no output."""

import os
from typing import NoReturn

from kernelagent.sandbox.build.request import BuildRequest, Built
from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.harness.caller import Caller
from kernelagent.sandbox.harness.fat_binaries import kernels_in
from kernelagent.sandbox.harness.modules import explain
from kernelagent.sandbox.harness.protocol import Failed, NeedsBuild
from kernelagent.sandbox.harness.step import afresh
from kernelagent.sandbox.harness.tracing import short_name, trace
from kernelagent.sandbox.isolation.processes.channel import Channel
from kernelagent.sandbox.profiling.messages import WARM_UP_CALLS, Traced, Tracing
from kernelagent.sandbox.profiling.standalone import step_and_inputs
from kernelagent.sandbox.worker.extensions import Extensions


def serve(channel: Channel) -> None:
    def ask_for(key: str, request: BuildRequest) -> NoReturn:
        channel.send(NeedsBuild(requests={key: request}))
        os._exit(0)

    order = channel.receive(Tracing)
    extensions = Extensions(order.assignment, ask_for, lambda: True)
    try:
        channel.send(_trace(order, extensions))
    except Exception as error:  # noqa: BLE001 - the candidate's code, or a profiler that this machine does not allow
        channel.send(Failed(status="runtime_error", message=explain(error)))


def _trace(order: Tracing, extensions: Extensions) -> Traced:
    device = hardware.start(order.assignment.job)
    step, (inputs,) = step_and_inputs(order.assignment, device, size=order.size or None)
    for _ in range(WARM_UP_CALLS):
        Caller(device).time_again(step, inputs)
    own = dict(extensions.kernels)
    if device.device.type == "cuda":
        libraries = [built.library for built in order.assignment.builds.values() if isinstance(built, Built)]
        own |= {name: kernel for library in libraries for name, kernel in kernels_in(library).items()}
    with afresh(step, inputs) as call:
        found = trace(call, device, order.size, own if order.assignment.source else None)
    return Traced(trace=found, symbols={short_name(name): kernel.symbol for name, kernel in own.items()})
