"""Captures calls in CUDA graphs, so that they can be timed without their launches."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.modules import explain
from kernelagent.sandbox.harness.values import Inputs

Model = Callable[..., Any]

_replay: Any = getattr(torch._C._CUDAGraph, "replay", None)
"""Bound before a candidate could replace it. PyTorch's builds for the CPU have none."""


class NotCapturable(Exception):
    """The text says why. The process is as it was."""


class CaptureFailed(Exception):
    """CUDA gave the capture up. PyTorch's allocator and generator do not recover from that, so the process is lost."""


class Replay:
    """One graph for all the calls of a turn, as a program has. Graphs that take turns each start late."""

    def __init__(self, model: Model, batch: list[Inputs], on_capture: Callable[[], None] = lambda: None) -> None:
        self._static = _copied(batch[0]) if batch[1:] else batch[0]
        self._graph, self._launch = torch.cuda.CUDAGraph(), _replay
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(torch.cuda.Stream()), warnings.catch_warnings(action="ignore"):
                # Libraries set themselves up for each stream, and may wait for the device to do so.
                model(*_copied(batch[0]).arguments())
                with _waiting_forbidden():
                    model(*_copied(batch[0]).arguments())
                torch.cuda.synchronize()
                on_capture()
                self._output = self._capture(model, self._static.arguments())
        except CaptureFailed:
            raise
        except Exception as error:  # noqa: BLE001 - the model's own code
            raise NotCapturable(_cause(error)) from None

    def __call__(self, *_: Any) -> Any:
        self._launch(self._graph)
        return self._output

    @contextmanager
    def on(self, inputs: Inputs) -> Iterator[None]:
        """A replay in here works on these inputs, and what it writes to them reaches them."""
        copy_inputs(inputs, self._static)
        yield
        copy_inputs(self._static, inputs)

    def _capture(self, model: Model, arguments: list[Any]) -> Any:
        self._graph.capture_begin()
        try:
            return model(*arguments)
        finally:
            try:
                self._graph.capture_end()
            except RuntimeError as error:
                raise CaptureFailed(_cause(error.__context__ or error)) from None


def copy_inputs(source: Inputs, target: Inputs) -> None:
    for tensor, place in zip(source.tensors, target.tensors, strict=True):
        if tensor.data_ptr() != place.data_ptr():
            footprint(place).copy_(footprint(tensor))


def _copied(inputs: Inputs) -> Inputs:
    """A call may write to its inputs, as it does to a cache and its length."""
    return inputs.map(lambda _, tensor: exact_copy(tensor))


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
