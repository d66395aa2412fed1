"""Asks the driver about the kernels in a built extension, since a CUDA toolkit from pip has no cuobjdump."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from kernelagent.sandbox.harness.hardware import checked

_FATBIN = re.compile(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)))
"""A fat binary's magic number, version and header size. The size of what follows comes next."""


class Compiled(NamedTuple):
    symbol: str
    local_bytes: int


def kernels_in(library: Path) -> dict[str, Compiled]:
    """By their demangled names. It needs a current CUDA context."""
    from cuda.bindings import driver

    local_size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
    device, kernels = checked(driver.cuCtxGetDevice()), {}
    for image in fat_binaries(library.read_bytes()):
        try:
            loaded = checked(driver.cuLibraryLoadData(image, [], [], 0, [], [], 0))
            count = checked(driver.cuLibraryGetKernelCount(loaded))
            for kernel in checked(driver.cuLibraryEnumerateKernels(count, loaded)) if count else []:
                symbol = checked(driver.cuKernelGetName(kernel)).decode()
                local_bytes = checked(driver.cuKernelGetAttribute(local_size, kernel, device))
                kernels[torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol] = Compiled(
                    symbol, local_bytes
                )
        except RuntimeError:
            continue  # Code for another GPU, or a driver from before CUDA 12.4. The times are still worth having.
    return kernels


def fat_binaries(library: bytes) -> Iterator[bytes]:
    for header in _FATBIN.finditer(library):
        (size,) = struct.unpack_from("<Q", library, header.end())
        yield library[header.start() : header.end() + 8 + size]
