"""The device as a measurement needs it: waited for, flushed, poisoned."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kernelagent.sandbox.harness.protocol import Job
from kernelagent.sandbox.isolation.confinement.policy import host_memory

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -4, -6
MIB = 1 << 20


class Cpu:
    """Its functions are bound when it is made, before any candidate could replace them."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        # Freed memory is reused, as on a GPU. Otherwise page faults dominate, and differ from process to process.
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)
        self.memory_bytes = host_memory()
        self.synchronize: Callable[[], object] = lambda: None
        self.flush = torch.empty(min(2 * largest_cpu_cache(), 128 * MIB), dtype=torch.uint8).zero_

    def release(self) -> None:
        """Gives freed memory back, for the other side to use."""
        _libc.malloc_trim(0)

    @contextmanager
    def poisoned(self, sizes: list[int]) -> Iterator[None]:
        """Memory allocated inside reads as NaN, or -1, until it is written. `sizes` are sure to be asked for."""
        _libc.mallopt(_M_PERTURB, 0x100)  # glibc fills with the complement of the low byte
        try:
            yield
        finally:
            _libc.mallopt(_M_PERTURB, 0)


class Cuda(Cpu):
    device = torch.device("cuda", 0)

    def __init__(self) -> None:
        properties = torch.cuda.get_device_properties(0)
        self.memory_bytes = properties.total_memory
        self.synchronize = torch._C._cuda_synchronize
        self.flush = torch.empty(4 * properties.L2_cache_size, dtype=torch.uint8, device=self.device).zero_
        self.flush()

    def release(self) -> None:
        torch.cuda.empty_cache()

    @contextmanager
    def poisoned(self, sizes: list[int]) -> Iterator[None]:
        from cuda.bindings import driver

        # Memory fresh from the driver is zero, so the allocator must have blocks in hand.
        blocks = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes]
        del blocks
        for segment in torch.cuda.memory_snapshot():
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    checked(driver.cuMemsetD8(address, 0xFF, block["size"]))
                address += block["size"]
        self.synchronize()
        yield


Hardware = Cpu


def start(job: Job) -> Hardware:
    """Sets this process up for forward passes on the job's device."""
    torch.set_grad_enabled(False)
    if job.kind == "cpu":
        return Cpu()
    if job.settings.precision == "reduced":
        torch.backends.cuda.matmul.allow_tf32 = True
    return Cuda()


def checked(result: tuple[Any, ...]) -> Any:
    """The value from a CUDA driver call, which returns its status first."""
    status, *values = result
    if status:
        kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"The CUDA driver failed with {status.name}.")
    return values[0] if values else None


def largest_cpu_cache() -> int:
    sizes = [path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=32 * MIB)
