"""Times the calls of submodules. On a GPU the times are read off its own timeline, so that nothing waits for them."""

import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from kernelagent.models.examples import Examples


class Span(NamedTuple):
    module: nn.Module
    ms: float
    callers: list[nn.Module]
    """Those of the timed modules that were running, the outermost first."""
    label: Any


def timeline(
    examples: Examples, modules: Iterable[nn.Module], label: Callable[..., Hashable] = lambda *_: None
) -> tuple[float, list[Span]]:
    """The time of one pass, and of each call in it. `label` gets a call's module, arguments and keywords."""
    stream = torch.cuda.current_stream(examples.gpus[0]) if len(examples.gpus) == 1 else None
    running: list[tuple[nn.Module, Hashable, Any]] = []
    ended: list[tuple[nn.Module, Hashable, Any, Any, list[nn.Module]]] = []

    def wait() -> None:
        for gpu in examples.gpus:
            torch.cuda.synchronize(gpu)

    def now() -> Any:
        if stream is not None:
            return stream.record_event(torch.cuda.Event(enable_timing=True))
        wait()  # The events of two GPUs cannot be compared.
        return time.perf_counter() * 1000

    def elapsed(start: Any, end: Any) -> float:
        return float(end - start if stream is None else start.elapsed_time(end))

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        running.append((module, label(module, args, kwargs), now()))

    def leave(*_: object) -> None:
        ended.append((*running.pop(), now(), [caller for caller, _, _ in running]))

    with ExitStack() as hooks:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        wait()
        began = now()
        examples.run()
        finished = now()
    wait()
    spans = [Span(module, elapsed(start, end), callers, given) for module, given, start, end, callers in ended]
    return elapsed(began, finished), spans
