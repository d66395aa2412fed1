"""Captures calls in CUDA graphs, so that they can be timed without their launches."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.modules import explain
from kernelagent.sandbox.harness.step import Step, afresh
from kernelagent.sandbox.harness.values import Inputs

_replay: Any = getattr(torch._C._CUDAGraph, "replay", None)
"""Bound before a candidate could replace it. PyTorch's builds for the CPU have none."""


class NotCapturable(Exception):
    """The text says why. The process is as it was."""


class CaptureFailed(Exception):
    """CUDA gave the capture up. PyTorch's allocator and generator do not recover from that, so the process is lost."""


class Replay:
    """One graph for all the calls of a turn, as a program has. Graphs that take turns each start late."""

    def __init__(self, step: Step, batch: list[Inputs], on_capture: Callable[[], None] = lambda: None) -> None:
        self.terms, self._step = step.terms, step
        self._static = batch[0].map(lambda _, tensor: exact_copy(tensor)) if batch[1:] else batch[0]
        self._graph, self._launch = torch.cuda.CUDAGraph(), _replay
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(_side_stream()), warnings.catch_warnings(action="ignore"):
                # Libraries set themselves up for each stream, and may wait for the device to do so.
                with afresh(step, batch[0]) as call:
                    call()
                with afresh(step, batch[0]) as call, _waiting_forbidden():
                    call()
                with step.on(self._static) as call:
                    torch.cuda.synchronize()
                    on_capture()
                    self._output = self._capture(call)
                torch.cuda.synchronize()
        except CaptureFailed:
            raise
        except Exception as error:  # noqa: BLE001 - the model's own code
            raise NotCapturable(_cause(error)) from None

    @contextmanager
    def on(self, inputs: Inputs) -> Iterator[Callable[[], Any]]:
        """The replay works on these inputs, and what it writes to them reaches them."""
        copy_inputs(inputs, self._static)
        with self._step.holding(self._static):
            yield self._call
        copy_inputs(self._static, inputs)

    def _call(self) -> Any:
        self._launch(self._graph)
        return self._output

    def _capture(self, call: Callable[[], Any]) -> Any:
        self._graph.capture_begin()
        try:
            return call()
        finally:
            try:
                self._graph.capture_end()
            except RuntimeError as error:
                raise CaptureFailed(_cause(error.__context__ or error)) from None


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """One for all captures, since a wait for the device looks at every stream that has been used."""
    return torch.cuda.Stream()


def copy_inputs(source: Inputs, target: Inputs) -> None:
    for tensor, place in zip(source.tensors, target.tensors, strict=True):
        if tensor.data_ptr() != place.data_ptr():
            footprint(place).copy_(footprint(tensor))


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
