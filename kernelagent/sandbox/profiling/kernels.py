"""The process that takes a trace: it calls a model under PyTorch's profiler, and looks at no output."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.autograd import profiler

from kernelagent.sandbox.build.request import BuildRequest, Built
from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.harness.beginning import begin
from kernelagent.sandbox.harness.caller import Caller
from kernelagent.sandbox.harness.compiling import compiled, first_call
from kernelagent.sandbox.harness.modules import explain
from kernelagent.sandbox.harness.protocol import Failed, NeedsBuild
from kernelagent.sandbox.isolation.processes.channel import Channel
from kernelagent.sandbox.languages import language_for
from kernelagent.sandbox.profiling.compiled import Compiled, kernels_in
from kernelagent.sandbox.profiling.messages import WARM_UP_CALLS, Traced, Tracing
from kernelagent.sandbox.profiling.standalone import model_and_arguments
from kernelagent.schema.baselines import BASELINES
from kernelagent.schema.profile import MAX_KERNELS, Kernel, Trace

_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at|native|c10|std)::|\(\)::\{lambda\(\)#\d+\}::operator")


def serve(channel: Channel) -> None:
    def ask_for(key: str, request: BuildRequest) -> NoReturn:
        channel.send(NeedsBuild(requests={key: request}))
        os._exit(0)

    begin(channel, _warm_up_the_compiler)
    order = channel.receive(Tracing)
    language_for(order.assignment.job.kind).watch(order.assignment.builds, ask_for, lambda: True)
    try:
        channel.send(_trace(order))
    except Exception as error:  # noqa: BLE001 - the candidate's code, or a profiler that this machine does not allow
        channel.send(Failed(status="runtime_error", message=explain(error)))


def _warm_up_the_compiler() -> None:
    """Its first use takes seconds, whatever it compiles. One tiny kernel disturbs no measurement."""
    with suppress(RuntimeError):
        torch.compile(lambda x: x + 1)(torch.ones(1, device="cuda"))


def _trace(order: Tracing) -> Traced:
    device = hardware.start(order.assignment.job)
    model, arguments = model_and_arguments(order.assignment, device.device, size=order.size or None)
    torch.backends.cudnn.benchmark |= order.cudnn_tuning
    model = compiled(model, method := BASELINES[order.method].method)
    with first_call(method):
        for _ in range(WARM_UP_CALLS):
            Caller(device).time(model, arguments)
    device.flush()
    device.synchronize()
    own: dict[str, Compiled] = {}
    if device.device.type == "cuda":
        libraries = [built.library for built in order.assignment.builds.values() if isinstance(built, Built)]
        own = {name: kernel for library in libraries for name, kernel in kernels_in(library).items()}
        kernels = _on_a_gpu(partial(model, *arguments), own)
    else:
        kernels = _on_a_cpu(partial(model, *arguments), is_candidate=bool(order.assignment.source))
    trace = Trace(
        kernels=sorted(kernels, key=lambda kernel: -kernel.ms)[:MAX_KERNELS],
        launches=sum(kernel.calls for kernel in kernels),
        busy_ms=sum(kernel.ms for kernel in kernels),
        size=order.size,
        notes=[] if kernels else ["The profiler saw no kernels; it may not be allowed on this machine."],
    )
    return Traced(trace=trace, symbols={short_name(name): kernel.symbol for name, kernel in own.items()})


def _on_a_gpu(call: Callable[[], object], own: dict[str, Compiled]) -> list[Kernel]:
    # Not torch.profiler, which imports the compiler and so takes seconds to start.
    with profiler.profile(use_device="cuda", use_kineto=True) as recording:
        call()
    recording.export_chrome_trace("trace.json")
    return launched(json.loads(Path("trace.json").read_bytes())["traceEvents"], own)


def launched(events: list[dict[str, Any]], own: dict[str, Compiled]) -> list[Kernel]:
    """The kernels in a Chrome trace, each with the configuration of its longest launch."""
    kernels: dict[str, Kernel] = {}
    on_device = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    for event in sorted(on_device, key=lambda event: -event["dur"]):
        name, facts = event["name"], event.get("args", {})
        first = Kernel(
            name=short_name(name),
            calls=0,
            ms=0,
            own=name in own,
            grid=facts.get("grid"),
            block=facts.get("block"),
            registers=facts.get("registers per thread"),
            shared_bytes=facts.get("shared memory"),
            local_bytes=own[name].local_bytes if name in own else None,
        )
        kernel = kernels.setdefault(name, first)
        kernel.calls += 1
        kernel.ms += event["dur"] / 1000
    return list(kernels.values())


def _on_a_cpu(call: Callable[[], object], *, is_candidate: bool) -> list[Kernel]:
    with profiler.profile() as recording, profiler.record_function("forward"):
        call()
    whole = next(event for event in recording.function_events if event.name == "forward")
    kernels: dict[str, Kernel] = {}
    for event in whole.cpu_children:
        name = short_name(event.name.removeprefix("aten::"))
        kernel = kernels.setdefault(name, Kernel(name=name, calls=0, ms=0))
        kernel.calls += 1
        kernel.ms += event.cpu_time_total / 1000
    rest = Kernel(name="its own C++ and Python", calls=1, ms=whole.self_cpu_time_total / 1000, own=True)
    return [*kernels.values(), *[rest] * is_candidate]


def short_name(name: str) -> str:
    """Without the return type, the parameters and the usual namespaces."""
    name = _NOISE.sub("", name)
    depth = 0
    for place, character in enumerate(name):
        depth += (character == "<") - (character == ">")
        if character == "(" and depth == 0 and name[place - 1] != " ":
            return name[:place][:160]
    return name[:160]
