"""Which classes the task's `Model` stands for: itself, and one to which it merely passes its inputs on."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from kernelagent.export.runtime.calls import Calling, Slot, slots_for
from kernelagent.export.runtime.facts import Unverified
from kernelagent.export.runtime.isolation import outside_inference_mode, replaced
from kernelagent.export.runtime.program import Program
from kernelagent.sandbox.harness.modules import cast_model
from kernelagent.sandbox.worker.candidate import _SkipLargeFills


class Role(NamedTuple):
    kind: type[nn.Module]
    calling: Calling
    child: str = ""
    """Its name in `Model`, if that is a wrapper."""


def verified_model(program: Program) -> nn.Module:
    """As the judge made it, but for the values of its weights."""
    arguments = program.init_arguments()
    with program.as_judged(torch.device("cpu")), outside_inference_mode(), _SkipLargeFills():
        model: nn.Module = program.task.Model(*arguments)
    cast_model(model, program.verified.dtype)
    return model.train(program.verified.mode == "train")


@functools.cache
def roles_of(program: Program) -> list[Role]:
    model = verified_model(program)
    found = [_as_subclass(program, model), _as_wrapper(program, model), Role(type(model), program.calling)]
    return [role for role in found if role]


def _as_subclass(program: Program, model: nn.Module) -> Role | None:
    own, base = type(model).__mro__[:2]
    overridden = {name for name in vars(own) if not name.startswith("__") and hasattr(base, name)}
    if not issubclass(base, nn.Module) or base.forward is nn.Module.forward or overridden - {"forward"}:
        return None
    if "forward" not in overridden:
        return Role(base, program.calling)

    def call(recorder: Callable[..., Any], slots: list[Slot | None]) -> Any:
        between: Any = type(base.__name__, (base,), {})
        between.forward = staticmethod(recorder)  # Only now, or an `__init_subclass__` might wrap it.
        with replaced(model, "__class__", type(own.__name__, (own, between), {})):
            return model(*slots)

    calling = _passed_on(program, base, call)
    return Role(base, calling) if calling else None


def _as_wrapper(program: Program, model: nn.Module) -> Role | None:
    children = list(model.named_children())
    if len(children) != 1 or [*model.parameters(recurse=False), *model.buffers(recurse=False)]:
        return None
    [(name, child)] = children
    if child._forward_hooks or child._forward_pre_hooks:
        return None

    def call(recorder: Callable[..., Any], slots: list[Slot | None]) -> Any:
        with replaced(child, "forward", recorder):
            return model(*slots)

    calling = _passed_on(program, type(child), call)
    return Role(type(child), calling, name) if calling else None


def _passed_on(program: Program, kind: type[nn.Module], call: Callable[..., Any]) -> Calling | None:
    """The call that reaches `kind`, if it is the only one, holds every input, and its result is returned as it is."""
    slots, result, calls = slots_for(program.verified.inputs), Slot(-1), []

    def recorder(*args: Any, **kwargs: Any) -> Slot:
        calls.append((args, kwargs))
        return result

    # The errors of code that takes a slot for a tensor.
    with contextlib.suppress(TypeError, AttributeError, AssertionError, ValueError, RuntimeError, Unverified):
        if call(recorder, slots) is result and len(calls) == 1:
            calling = Calling(kind, len(slots), *calls[0])
            if all(found is slot for found, slot in zip(calling.inputs(*calls[0]), slots, strict=True)):
                return calling
    return None
