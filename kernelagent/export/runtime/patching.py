"""Makes the matching submodules of a model use the candidate. Each stays the same object, and gets another class."""

import functools
import inspect
from types import FunctionType
from typing import Any

from torch import nn

from kernelagent.export.runtime.dispatch import Dispatch
from kernelagent.export.runtime.drop_in import Accelerated
from kernelagent.export.runtime.matching import class_difference, matcher_of, original_class, outdated
from kernelagent.export.runtime.program import Program
from kernelagent.export.runtime.roles import Role, roles_of
from kernelagent.export.runtime.state import Blueprint, hook_counts

_REASONS_SHOWN = 3


class Patched(Accelerated):
    _exported_model: Any
    """The export's `ModelNew`, by which a pickle finds the export again."""
    _exported_original: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A new module of a patched one's class, such as a slice of a `Sequential`, is an ordinary one."""
        self.__class__ = self._exported_original
        type(self).__init__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return _blank_patched, (self._exported_model, self._exported_original), state


def patch_model(model_new: Any, model: nn.Module, raise_on_fallback: bool) -> list[str]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not a {type(model).__name__}.")
    program: Program = model_new._exported
    if reason := outdated(program):
        raise ValueError(f"Nothing was patched: {reason}.")
    matcher, names = matcher_of(program), {role.kind.__name__ for role in roles_of(program)}
    matches: dict[str, tuple[nn.Module, Role | None]] = {}
    reasons = []
    for name, module in model.named_modules():
        kind = original_class(module)
        if getattr(type(module), "_exported", None) is program:
            matches[name] = module, None
        elif kind.__name__ in names:
            role, difference = _role_of(program, kind)
            if difference := difference or matcher.difference(module, role):
                reasons.append(f"{name or 'the model'}: {difference}")
            else:
                matches[name] = module, role
    if not matches:
        raise ValueError(_why_nothing(program, model, reasons))
    for module, found in matches.values():
        if found:
            _patch(model_new, module, matcher.model.get_submodule(found.child))
        if module.raise_on_fallback != raise_on_fallback:
            vars(module)["raise_on_fallback"] = raise_on_fallback
    return list(matches)


@functools.cache
def _role_of(program: Program, kind: type) -> tuple[Role, str | None]:
    """The role of its name that it fits, or else the first one and why it does not."""
    tried = [
        (role, class_difference(kind, role.kind)) for role in roles_of(program) if role.kind.__name__ == kind.__name__
    ]
    role, difference = min(tried, key=lambda each: each[1] is not None)
    return role, difference and f"it {difference}"


def _why_nothing(program: Program, model: nn.Module, reasons: list[str]) -> str:
    wanted = roles_of(program)[0].kind.__name__
    if not reasons:
        kinds = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
        return f"Nothing was patched: this export is for a {wanted}, and the model has only {kinds}."
    more = f"; and {len(reasons) - _REASONS_SHOWN} more" if len(reasons) > _REASONS_SHOWN else ""
    return (
        f"Nothing was patched: no {wanted} in the model is configured as the verified one "
        f"({'; '.join(reasons[:_REASONS_SHOWN])}{more}). Capture and optimize that module."
    )


def _patch(model_new: Any, module: nn.Module, verified: nn.Module) -> None:
    module.__class__ = _patched_class(model_new, original_class(module))
    # The candidate would pass over hooks that the user has put on submodules, so they count as a change.
    blueprint = Blueprint.of(module)
    blueprint.structure.update(hook_counts(verified))
    vars(module)["_exported_dispatch"] = Dispatch(blueprint)


@functools.cache
def _patched_class(model_new: Any, kind: Any) -> type[nn.Module]:
    """It has the original's name, and its `forward` the original's signature, since some parents look at them."""
    role, shared = _role_of(model_new._exported, kind)[0], Accelerated.forward
    forward: Any = FunctionType(shared.__code__, shared.__globals__, closure=shared.__closure__)
    forward.__signature__ = inspect.signature(kind.forward)
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "forward": forward,
        "_exported": model_new._exported,
        "_exported_calling": role.calling,
        "_exported_prefix": role.child and f"{role.child}.",
        "_exported_model": model_new,
        "_exported_original": kind,
    }
    return type(kind.__name__, (Patched, kind), members)


def _blank_patched(model_new: Any, kind: Any) -> nn.Module:
    return object.__new__(_patched_class(model_new, kind))
