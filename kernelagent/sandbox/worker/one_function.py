"""Is forward one `torch.autograd.Function`? Then an export can make two operators of its two halves."""

from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from kernelagent.sandbox.harness.dispatching import EagerMode
from kernelagent.sandbox.harness.step import Step
from kernelagent.sandbox.harness.values import Inputs, leaves


def obstacle(step: Step, inputs: Inputs) -> str:
    """Empty if it is."""
    forward_pass = step.forward_pass(inputs)
    with step.holding(inputs), (outside := _Outside()):
        roots = forward_pass().roots  # A node is valid only while its outputs live.
    nodes: list[Any] = [root.grad_fn for root in roots.values()]
    if outside.operators:
        return f"it runs {outside.operators[0]} outside"
    if len(set(nodes)) != 1 or not isinstance(nodes[0], BackwardCFunction):
        return "its outputs are not all those of one"
    if any(before and not hasattr(before, "variable") for before, _ in nodes[0].next_functions):
        return "it passes one's output to another"
    kept = [name for name, leaf in leaves(vars(nodes[0]), "vars(ctx)") if isinstance(leaf, torch.Tensor)]
    return f"it keeps a tensor in {kept[0]}" if kept else ""


class _Outside(EagerMode):
    """Inside a function's forward, gradients are turned off."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled() and (name := func.overloadpacket.__name__) != "detach":
            self.operators.append(name)
        return func(*args, **(kwargs or {}))
