"""The kernels of one call, by PyTorch's profiler. Once that has run, a process launches more slowly for good."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler

from kernelagent.sandbox.harness.fat_binaries import Compiled
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.schema.profile import MAX_KERNELS, Kernel, Size, Trace

_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at|native|c10|std)::|\(\)::\{lambda\(\)#\d+\}::operator")
_HEAD_START_CYCLES = 20_000_000
"""About 10 ms. The GPU spins while Python launches, so that the kernels then follow and overlap as in a graph."""


def trace(call: Callable[[], object], hardware: Hardware, size: Size, own: dict[str, Compiled] | None) -> Trace:
    """Of a model that is warm. `own` are a candidate's kernels, and None for the reference."""
    hardware.flush()
    hardware.synchronize()
    on_gpu = hardware.device.type == "cuda"
    kernels = _on_a_gpu(call, own or {}) if on_gpu else _on_a_cpu(call, is_candidate=own is not None)
    return Trace(
        kernels=sorted(kernels, key=lambda kernel: -kernel.ms)[:MAX_KERNELS],
        launches=sum(kernel.calls for kernel in kernels),
        busy_ms=sum(kernel.ms for kernel in kernels),
        size=size,
        notes=[] if kernels else ["The profiler saw no kernels; it may not be allowed on this machine."],
    )


def _on_a_gpu(call: Callable[[], object], own: dict[str, Compiled]) -> list[Kernel]:
    # Not torch.profiler, which imports the compiler and so takes seconds to start.
    with profiler.profile(use_device="cuda", use_kineto=True) as recording:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        call()
    recording.export_chrome_trace("trace.json")
    return launched(json.loads(Path("trace.json").read_bytes())["traceEvents"], own)


def launched(events: list[dict[str, Any]], own: dict[str, Compiled]) -> list[Kernel]:
    """The kernels in a Chrome trace, without the head start."""
    on_device = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    on_device = [event for event in on_device if "::spin_kernel(" not in event["name"]]
    kernels: dict[object, Kernel] = {}
    covered = -math.inf
    for place, event in enumerate(sorted(on_device, key=lambda event: event["ts"] + event["dur"])):
        name, facts, end = event["name"], event.get("args", {}), event["ts"] + event["dur"]
        first = Kernel(
            name=short_name(name),
            calls=0,
            ms=0,
            place=place,
            own=name in own,
            grid=facts.get("grid"),
            block=facts.get("block"),
            registers=facts.get("registers per thread"),
            shared_bytes=facts.get("shared memory"),
            local_bytes=own[name].local_bytes if name in own else None,
        )
        kernel = kernels.setdefault(name if len(on_device) > MAX_KERNELS else place, first)
        kernel.calls += 1
        # A kernel that was started early spends the overlap waiting.
        kernel.ms += min(event["dur"], end - covered) / 1000
        covered = end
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
