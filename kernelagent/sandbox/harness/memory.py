"""How much memory does this process hold on the device?"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.sandbox.harness.buffer import Buffer
from kernelagent.sandbox.harness.weights import gather


def held_bytes(buffer: Buffer) -> int:
    """Apart from the shared buffer. Memory that PyTorch did not allocate is not seen."""
    gc.collect()
    if buffer.bytes.is_cuda:
        return _held_on_a_gpu()
    plain = (each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter) and each.is_cpu)
    return _storage_bytes(tensor for tensor in plain if _is_stored(tensor) and not buffer.holds(tensor))


@contextmanager
def peak_memory(device: torch.device) -> Iterator[list[int]]:
    """Its item becomes the most that was allocated inside. It stays 0 on a CPU, which keeps no count."""
    peak = [0]
    if device.type != "cuda":
        yield peak
        return
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield peak
    peak[0] = torch.cuda.max_memory_allocated() - before


def weight_bytes(model: nn.Module) -> int:
    stored, loose = gather(model)
    return _storage_bytes(filter(_is_stored, [*stored.values(), *loose.values()]))


def _held_on_a_gpu() -> int:
    """Without cuBLAS's workspaces, which the reference has too; unless a graph may have captured their addresses."""
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_snapshot()
    if any(map(_is_pooled, segments)):
        return _segment_bytes(segments)
    torch._C._cuda_clearCublasWorkspaces()
    held = _segment_bytes(torch.cuda.memory_snapshot())
    if held < _segment_bytes(segments):
        torch._C._cuda_getCurrentBlasHandle()  # Gives it a new workspace, in case the candidate has kept the handle.
    return held


def _segment_bytes(segments: list[dict[str, Any]]) -> int:
    """What tensors asked for, and the whole of each graph's pool, which nothing else can use."""
    return sum(
        segment["total_size"]
        if _is_pooled(segment)
        else sum(block["requested_size"] for block in segment["blocks"] if block["state"] == "active_allocated")
        for segment in segments
    )


def _is_pooled(segment: dict[str, Any]) -> bool:
    return any(segment["segment_pool_id"])


def _is_stored(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def _storage_bytes(tensors: Iterable[Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
