"""Captures calls in CUDA graphs, so that they can be timed without their launches."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kernelagent.sandbox.harness.modules import explain

Model = Callable[..., Any]

_replay = getattr(torch._C._CUDAGraph, "replay", None)
"""Bound before a candidate could replace it. PyTorch's builds for the CPU have none."""


class NotCapturable(Exception):
    """The text says why. The process is as it was."""


class CaptureFailed(Exception):
    """CUDA gave the capture up. PyTorch's allocator and generator do not recover from that, so the process is lost."""


def capture(calls: list[tuple[Model, list[Any]]], on_capture: Callable[[], None] = lambda: None) -> list[Model]:
    """For each model and its arguments, a function that replays the call, on whatever those tensors then hold."""
    first, its_arguments = calls[0]
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
            first(*its_arguments)  # Libraries set themselves up for each stream, and may wait for the device to do so.
            with _waiting_forbidden():
                first(*its_arguments)
            torch.cuda.synchronize()
            on_capture()
            return [_captured(model, arguments, pool) for model, arguments in calls]
    except CaptureFailed:
        raise
    except Exception as error:  # noqa: BLE001 - the model's own code
        raise NotCapturable(_cause(error)) from None


def _captured(model: Model, arguments: list[Any], pool: Any) -> Model:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        output = model(*arguments)
    finally:
        try:
            graph.capture_end()
        except RuntimeError as error:
            raise CaptureFailed(_cause(error.__context__ or error)) from None
    launch: Any = _replay

    def replay() -> Any:
        launch(graph)
        return output

    return replay


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """Finds the commonest obstacle, such as `.item()`, in a way that does no harm."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _cause(error: BaseException) -> str:
    if "synchronizing CUDA operation" in str(error):
        return "it waits for the device, as .item() or a copy to or from the host does"
    return explain(error).rpartition(f"{type(error).__name__}: ")[2].partition("\n")[0][:300].rstrip(".") or "it raises"
