"""Runs a candidate where it was verified: on its GPU's default stream, to which `<<<grid, block>>>` launches go."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def on_default_stream(index: int) -> bool:
    # This runs on every call, and the public way to the current stream builds an object each time.
    return torch._C._cuda_getDevice() == index and not torch._C._cuda_getCurrentRawStream(index)


@contextlib.contextmanager
def default_stream(device: torch.device) -> Iterator[list[Tensor]]:
    """The work inside is ordered as if it were on the caller's stream. Put its results in the list."""
    results: list[Tensor] = []
    if device.type != "cuda":
        yield results
        return
    caller, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    default.wait_stream(caller)
    try:
        with torch.cuda.device(device), torch.cuda.stream(default):
            yield results
    finally:
        caller.wait_stream(default)
    for tensor in results:
        if tensor.is_cuda:
            # Or the allocator would hand its memory out again while the caller's stream still reads it.
            tensor.record_stream(caller)
