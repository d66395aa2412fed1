"""The one block of memory that judge and worker share. It is an allocation of its own, passed as a descriptor."""

import fcntl
import mmap
import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernelagent.sandbox.harness.hardware import checked
from kernelagent.sandbox.harness.protocol import Call, Slot
from kernelagent.sandbox.harness.values import Inputs

ALIGNMENT = 512
"""As PyTorch's CUDA allocator aligns."""


class Buffer:
    def __init__(self, device: torch.device, size: int, fd: int | None = None) -> None:
        """Makes a buffer, or maps the one behind `fd`."""
        self._memory = (_CudaMemory if device.type == "cuda" else _HostMemory)(size, fd)
        self.size, self.fd = size, self._memory.fd
        self.bytes = self._memory.bytes

    def view(self, slot: Slot) -> Tensor:
        """A tensor with a storage of its own, as a caller's would have."""
        dtype = getattr(torch, slot.dtype)
        end = slot.offset + _span(slot.shape, slot.strides) * dtype.itemsize
        if end > self.size:
            raise BufferError("The task's tensors grew far past the sizes that were seen while it was prepared.")
        storage = self.bytes.untyped_storage()[slot.offset : end]
        return torch.empty(0, dtype=dtype, device=self.bytes.device).set_(storage, 0, slot.shape, slot.strides)

    def inputs(self, call: Call) -> Inputs:
        return Inputs(call.template, [self.view(slot) for slot in call.inputs])

    def write(self, slot: Slot, tensor: Tensor) -> None:
        footprint(self.view(slot)).copy_(footprint(tensor))

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.bytes.data_ptr() < self.size

    def close(self) -> None:
        del self.bytes
        self._memory.close()
        os.close(self.fd)


def lay_out(tensors: Iterable[Tensor], start: int = 0, *, packed: bool = False) -> tuple[list[Slot], int]:
    """Places for the tensors, and where they end. Unless `packed`, each keeps its strides and its misalignment."""
    slots = []
    for tensor in tensors:
        shape = list(tensor.shape)
        strides = list(torch.empty(shape, device="meta").stride() if packed else tensor.stride())
        start += 0 if packed else int(tensor.storage_offset()) * tensor.itemsize % ALIGNMENT
        slots.append(Slot(offset=start, dtype=str(tensor.dtype).removeprefix("torch."), shape=shape, strides=strides))
        start = _round_up(start + _span(shape, strides) * tensor.itemsize, ALIGNMENT)
    return slots, start


def dense_strides(tensor: Tensor) -> list[int]:
    """Its order in memory, with any gaps closed."""
    return list((tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride())


def footprint(tensor: Tensor) -> Tensor:
    """All the memory from a tensor's first element to its last, which can be written even if it is expanded."""
    return tensor.as_strided([_span(list(tensor.shape), list(tensor.stride()))], [1])


def exact_copy(tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
    """With the same strides and misalignment. `clone` and `to` would close its gaps and fill in an expansion."""
    offset = int(tensor.storage_offset()) % (ALIGNMENT // tensor.itemsize)
    source = footprint(tensor)
    memory = torch.empty(offset + len(source), dtype=dtype or tensor.dtype, device=device or tensor.device)
    memory[offset:].copy_(source)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _span(shape: list[int], strides: list[int]) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _HostMemory:
    def __init__(self, size: int, fd: int | None) -> None:
        if fd is None:
            fd = os.memfd_create("buffer", os.MFD_ALLOW_SEALING)
            os.ftruncate(fd, size)
            # A worker that could shrink it could crash its judge.
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        self.fd = fd
        # Populated now, so that no timed call pays for a first touch.
        memory = mmap.mmap(fd, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)

    def close(self) -> None:
        del self.bytes


class _CudaMemory:
    """Through the driver's virtual memory calls: a classic IPC handle would expose the judge's neighbouring tensors."""

    def __init__(self, size: int, fd: int | None) -> None:
        from cuda.bindings import driver

        self._driver: Any = driver
        as_fd = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = as_fd
        properties.location.type = access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._size = _round_up(size, checked(driver.cuMemGetAllocationGranularity(properties, least)))
        if fd is None:
            handle = checked(driver.cuMemCreate(self._size, properties, 0))
            fd = int(checked(driver.cuMemExportToShareableHandle(handle, as_fd, 0)))
        else:
            handle = checked(driver.cuMemImportFromShareableHandle(fd, as_fd))
        self.fd = fd
        self._address = checked(driver.cuMemAddressReserve(self._size, 0, 0, 0))
        checked(driver.cuMemMap(self._address, self._size, 0, handle, 0))
        checked(driver.cuMemRelease(handle))
        checked(driver.cuMemSetAccess(self._address, self._size, [access], 1))
        array = {"shape": (size,), "typestr": "|u1", "data": (int(self._address), False), "version": 2}
        self.bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device="cuda:0")

    def close(self) -> None:
        torch.cuda.synchronize()
        checked(self._driver.cuMemUnmap(self._address, self._size))
        checked(self._driver.cuMemAddressFree(self._address, self._size))
