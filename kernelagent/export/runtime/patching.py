"""Hands a module's calls to its exports, the latest first. A patched module stays the same object."""

import functools
import inspect
import warnings
from types import FunctionType
from typing import Any

import torch
from torch import nn

from kernelagent.export.runtime.candidates import views
from kernelagent.export.runtime.likeness import alike, class_difference
from kernelagent.export.runtime.patch import Patch
from kernelagent.export.runtime.reference import original_class
from kernelagent.export.runtime.serving import Export, refusal, warn_once


class Accelerated(nn.Module):
    """Stands before the reference's class among the bases, so the weights and `super().forward` are the reference's."""

    raise_on_fallback = False  # Raise `Unverified` where the reference would run.
    _exports: tuple[Patch, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "forward" not in self.__dict__ or torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        first = self._exports[0]
        before = sum(patch.served for patch in self._exports) + first.fallbacks.total()
        output = super().__call__(*args, **kwargs)
        if sum(patch.served for patch in self._exports) + first.fallbacks.total() == before:
            _fall_back(self, ["a forward that was set on the instance bypasses it"] * len(self._exports), False)
        return output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        compiling, reasons = torch.compiler.is_compiling(), []
        for patch in self._exports:
            output, reason = patch.traced(self, args, kwargs) if compiling else patch.called(self, args, kwargs)
            if reason is None:
                if not compiling:
                    patch.served += 1
                return output
            reasons.append(reason)
        _fall_back(self, reasons, compiling)
        return super().forward(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Lets go of weights that have moved, or they would keep their memory."""
        pools = [(patch, patch.export.pools, patch.weights) for patch in self._exports]
        result = super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        for patch, known, weights in pools:
            patch.watch, patch.pool, patch.weights = None, None, []
            for key in [key for key in list(known) if weights and key[1:] == tuple(map(id, weights))]:
                if known[key].views != views(weights):
                    del known[key]
        return result

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for patch in self._exports:
            patch.loads += patch.export.packs
            if patch.pool:  # The candidate is compared again, since it may have no place for a buffer.
                patch.pool.reset(None)
        super()._load_from_state_dict(*args, **kwargs)


def _fall_back(module: Any, reasons: list[str], compiling: bool) -> None:
    if reasons and module.raise_on_fallback:
        raise refusal("; ".join(reasons))
    for index, reason in enumerate(reasons):
        warn_once(reason)
        if not compiling:
            module._exports[index].fallbacks[reason] += 1


def make_model_new(export: Export, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    reference, users_dtype = export.reference, torch.get_default_dtype()
    signature = inspect.signature(reference.task.Model.__init__)
    given, wanted = signature.bind(None, *args, **kwargs), signature.bind(None, *reference.arguments())
    given.apply_defaults()
    wanted.apply_defaults()
    objection = (
        "" if alike(given.arguments, wanted.arguments) else "its constructor's arguments are not the verified ones"
    )
    torch.set_default_dtype(users_dtype if reference.default_dtype == torch.float32 else reference.default_dtype)
    try:
        reference.task.Model.__init__(model, *args, **kwargs)
    finally:
        torch.set_default_dtype(users_dtype)
    model._exports = (Patch(export, reference.roles[-1], model, None, objection),)


@functools.cache
def _patched_class(kind: Any) -> type[nn.Module]:
    """It has the original's name, and its `forward` the original's signature, since some parents look at them."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """A new module of this class, such as a slice of a `Sequential`, is an ordinary one."""
        self.__class__ = kind
        kind.__init__(self, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), self.__getstate__()

    shared = Accelerated.forward
    forward: Any = FunctionType(shared.__code__, shared.__globals__, closure=shared.__closure__)
    forward.__signature__ = inspect.signature(kind.forward)
    members = {"__init__": __init__, "__reduce_ex__": __reduce_ex__, "forward": forward, "_unpatched": kind}
    return type(kind.__name__, (Accelerated, kind), members | {"__module__": kind.__module__})


def _blank(kind: Any) -> nn.Module:
    return object.__new__(_patched_class(kind))


def _drop_leftover_forward(module: nn.Module) -> None:
    """A hook of accelerate's that was removed leaves the class's `forward` on the instance."""
    left: Any = vars(module).get("forward")
    if getattr(left, "__self__", None) is module and left.__func__ in (
        type(module).forward,
        original_class(module).forward,
    ):
        del module.forward


def patch_model(exports: list[Export], model: nn.Module, raise_on_fallback: bool, frozen: bool) -> list[str]:
    """The first of the exports is asked first."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not a {type(model).__name__}.")
    found = [_matches(export, model, frozen) for export in exports]
    for module, patch in (match for matches in reversed(found) for match in matches.values()):
        _drop_leftover_forward(module)
        if not hasattr(module, "_exports"):
            module.__class__ = _patched_class(original_class(module))
        others = [each for each in module._exports if each is not patch]
        vars(module).update(_exports=(patch, *others), raise_on_fallback=raise_on_fallback)
        if patch.frozen is None:
            module.frozen = frozen or module.frozen
        else:
            patch.frozen = frozen
    if skipped := sorted({name for export in exports for name in export.verified.skipped}):
        told = f"The kernel was never checked on these kinds of input, which no guard notices: {', '.join(skipped)}"
        warnings.warn(f"{told} (the task's SKIP_VARIANTS).", stacklevel=3)
    return [name for name, _ in model.named_modules() if any(name in matches for matches in found)]


def _matches(export: Export, model: nn.Module, frozen: bool) -> dict[str, tuple[Any, Patch]]:
    reference, matches, reasons = export.reference, {}, []
    for name, module in model.named_modules():
        kind, own = original_class(module), _patches_of([export], module)
        roles = [role for role in reference.roles if role.kind.__name__ == kind.__name__]
        if own:
            matches[name] = module, own[0]
        elif roles:
            role = min(roles, key=lambda role: class_difference(kind, role.kind) is not None)
            if difference := class_difference(kind, role.kind):
                reasons.append(f"{name or 'the model'}: it {difference}")
            elif (new := Patch(export, role, module, frozen)).objection:
                reasons.append(f"{name or 'the model'}: {new.objection}")
            else:
                matches[name] = module, new
    if not matches:
        wanted, kinds = reference.roles[0].kind.__name__, sorted({type(each).__name__ for each in model.modules()})
        why = f"no {wanted} in the model is configured as the verified one ({'; '.join(reasons[:3])})"
        other = f"this export is for a {wanted}, and the model has only {', '.join(kinds)}"
        raise ValueError(f"Nothing was patched: {why if reasons else other}.")
    return matches


def _patches_of(exports: list[Export], module: nn.Module) -> list[Patch]:
    operators = [export.verified.operator for export in exports]
    return [patch for patch in getattr(module, "_exports", ()) if patch.export.verified.operator in operators]


def unpatch_model(exports: list[Export], model: nn.Module) -> list[str]:
    names = []
    for name, module in model.named_modules():
        if own := [patch for patch in _patches_of(exports, module) if patch.frozen is not None]:
            names.append(name)
            _drop_leftover_forward(module)
            module._exports = tuple(each for each in module._exports if each not in own)
            if not module._exports:
                del module._exports, module.raise_on_fallback
                module.__class__ = original_class(module)
    return names


def stats_of(exports: list[Export], model: nn.Module) -> dict[str, dict[str, Any]]:
    """Of several kernels on one module, the first gives the reason for a call that none took."""
    found = {name: patches for name, module in model.named_modules() if (patches := _patches_of(exports, module))}
    return {
        name: {"served": sum(patch.served for patch in patches), "fallbacks": dict(patches[0].fallbacks)}
        for name, patches in found.items()
    }
