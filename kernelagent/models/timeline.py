"""Times the calls of submodules. On a GPU the times are read off its own timeline, so that nothing waits for them."""

import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from kernelagent.models.examples import Call, Examples


class Span(NamedTuple):
    module: nn.Module
    ms: float
    callers: list[nn.Module]
    """Those of the timed modules that were running, the outermost first."""
    label: Any


def timeline(
    examples: Examples, modules: Iterable[nn.Module], label: Callable[..., Hashable] = lambda *_: None
) -> tuple[float, list[Span]]:
    """The time of one pass, and of each call with its backward pass. `label` gets a module, arguments and keywords."""
    stream = torch.cuda.current_stream(examples.gpus[0]) if len(examples.gpus) == 1 else None
    running: list[tuple[nn.Module, Hashable, int, Any]] = []
    ended: list[tuple[nn.Module, Hashable, list[Any], list[nn.Module]]] = []  # With each part's start and end.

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
        running.append((module, label(module, args, kwargs), torch._C._autograd._get_sequence_nr(), now()))

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        module, given, first_node, start = running.pop()
        moments = [start, now()]
        if torch._C._current_graph_task_id() >= 0 and any(len(each[2]) % 2 for each in ended):
            return  # It is computed again, within the time of a call's backward pass.
        ended.append((module, given, moments, [each[0] for each in running]))
        if nodes := _nodes_of(output, first_node):  # Autograd runs the latest first.
            nodes[-1].register_prehook(lambda _: moments.append(now()))
            nodes[0].register_hook(lambda *_: moments.append(now()) if len(moments) % 2 else None)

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
    spans = [Span(module, sum(map(elapsed, at[::2], at[1::2])), callers, given) for module, given, at, callers in ended]
    return elapsed(began, finished), spans


def _nodes_of(output: Any, first: int) -> list[Any]:
    """Those of its graph from number `first` on, in the order in which they were made."""
    found: dict[Any, int] = {}
    waiting: list[Any] = [tensor.grad_fn for tensor in Call((output,), {}).tensors] if torch.is_grad_enabled() else []
    for node in waiting:
        if node and node not in found and node.next_functions and node._sequence_nr() >= first:
            found[node] = node._sequence_nr()
            waiting += [before for before, _ in node.next_functions]
    return sorted(found, key=found.__getitem__)
