"""Measures what the device can do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernelagent.sandbox.harness.caller import Caller
from kernelagent.sandbox.harness.hardware import MIB, Hardware, largest_cpu_cache
from kernelagent.sandbox.judge.reference.reference import tf32
from kernelagent.schema.profile import Rates


def measure(hardware: Hardware) -> Rates:
    return _of_a_gpu(hardware) if hardware.device.type == "cuda" else _of_a_cpu(hardware)


def _of_a_cpu(hardware: Hardware) -> Rates:
    return Rates(
        bytes_per_second=_bandwidth(hardware, 32 * MIB, 0),
        flops={"float32": _matmul_rate(hardware, 512, torch.float32, 0)},
        call_ms=0,
        cache_bytes=largest_cpu_cache(),
        vectors=torch.backends.cpu.get_cpu_capability(),
    )


def _of_a_gpu(hardware: Hardware) -> Rates:
    properties: Any = torch.cuda.get_device_properties(0)  # Its stub lacks some of them.
    call = min(_seconds(hardware, torch.empty(1, device=hardware.device).zero_, 21))
    flops = {}
    for name, dtype in (("float32", torch.float32), ("tf32", torch.float32), ("half", torch.float16)):
        with tf32(name == "tf32"):
            flops[name] = _matmul_rate(hardware, 4096 if name == "float32" else 8192, dtype, call)
    return Rates(
        bytes_per_second=_bandwidth(hardware, min(1024 * MIB, hardware.memory_bytes // 16), call),
        flops=flops,
        has_float8=(properties.major, properties.minor) >= (8, 9),
        call_ms=1000 * call,
        cache_bytes=properties.L2_cache_size,
        shared_bytes=properties.shared_memory_per_block_optin,
        registers=properties.regs_per_multiprocessor,
        threads=properties.max_threads_per_multi_processor,
    )


def _bandwidth(hardware: Hardware, size: int, overhead: float) -> float:
    source, target = torch.ones(2, size // 4, device=hardware.device)
    return 2 * size / _working_seconds(hardware, partial(target.copy_, source), overhead)


def _matmul_rate(hardware: Hardware, side: int, dtype: torch.dtype, overhead: float) -> float:
    """On random values: zeros draw less power, and so run faster than any real matmul."""
    left, right = torch.randn(2, side, side, dtype=dtype, device=hardware.device)
    return 2 * side**3 / _working_seconds(hardware, partial(torch.mm, left, right.T), overhead)


def _working_seconds(hardware: Hardware, work: Callable[[], object], overhead: float) -> float:
    """Beside another program, an empty call can seem to take longer than the work."""
    best = min(_seconds(hardware, work, 4))
    return best - min(overhead, best / 10)


def _seconds(hardware: Hardware, work: Callable[[], object], times: int) -> list[float]:
    caller = Caller(hardware)
    return [caller.time(work)[1] / 1e9 for _ in range(times)]
