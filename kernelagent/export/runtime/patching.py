"""Hands a module's calls to its exports, the latest first. A patched module stays the same object."""

import collections
import copy
import functools
import inspect
import operator
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from kernelagent.export.runtime.caches import is_static, layer_of, store, tensors_of
from kernelagent.export.runtime.calls import Role
from kernelagent.export.runtime.candidates import Pool, views
from kernelagent.export.runtime.facts import Unverified
from kernelagent.export.runtime.guard import outline
from kernelagent.export.runtime.likeness import alike, class_difference
from kernelagent.export.runtime.reference import NO_SETTINGS, original_class, steps_to
from kernelagent.export.runtime.serving import Export, refusal, warn_once
from kernelagent.export.runtime.trees import SCALARS, flat, follow, tensors_in

_PROBE = torch.empty(0, device="cpu")


class Watch:
    """Notices, with a few loops in C, that a submodule, a hook, a weight or a setting was added or replaced."""

    def __init__(self, module: nn.Module, constants: list[Tensor]) -> None:
        self.module = module
        self._tables: list[Any] = []
        self._entries: list[tuple[Any, Any, Any]] = []
        for part in module.modules():
            self._add(vars(part), [key for key in vars(part) if key == "training" or key not in NO_SETTINGS], 3)
            for table in (part._parameters, part._buffers, part._modules):
                self._add(table, list(table), 0)
            self._tables += [] if part is module else [part._forward_hooks, part._forward_pre_hooks]
        self._lengths = list(map(len, self._tables))
        self._owners, self._keys, self._values = zip(*self._entries, strict=True)
        self._versions = [(x, x._version) for x in constants if not x.is_inference()]

    def _add(self, table: Any, keys: Any, depth: int) -> None:
        self._tables.append(table)
        for key in keys:
            self._entries.append((table, key, value := table[key]))
            inner = value if isinstance(value, dict | list) or callable(value) else getattr(value, "__dict__", None)
            if depth and isinstance(inner, dict | list) and not any(inner is seen for seen in self._tables):
                self._add(inner, list(inner if isinstance(inner, dict) else range(len(inner)))[:256], depth - 1)

    def holds(self, module: nn.Module) -> bool:
        try:
            return (
                module is self.module
                and [*map(len, self._tables)] == self._lengths
                and all(map(operator.is_, map(operator.getitem, self._owners, self._keys), self._values))
                and (not self._versions or all(x._version == version for x, version in self._versions))
            )
        except KeyError:
            return False


class Patch:
    """One export's hold on one module."""

    def __init__(self, export: Export, role: Role, module: Any, frozen: bool | None, objection: str = "") -> None:
        """`frozen` is None in a `ModelNew`, which has it as an attribute."""
        self.export, self.role_index, self.frozen = export, export.reference.roles.index(role), frozen
        self.standing, self.loads, self.served, self.cache = objection, 0, 0, role.cache
        self.fallbacks: collections.Counter[str] = collections.Counter()
        self.watch: Watch | None = None
        self.pool: Pool | None = None
        self.weights: list[Tensor] = []
        self.examine(module)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": None, "weights": [], "pool": None}

    def examine(self, module: Any) -> None:
        """Compares it with the verified one, and notes what `changed` is to look at from now on."""
        reference = self.export.reference
        child, self.pool, self.weights = reference.roles[self.role_index].child, None, []
        depth, verified = len(steps_to(child)), reference.model.get_submodule(child)
        self.objection = self.standing or reference.difference(module, child, same_constants=self.frozen is not None)
        if not self.objection:
            self.steps = [steps[depth:] for steps in reference.steps]
            self.weights = [follow(module, steps) for steps in self.steps]
            owns = [own for _, own in verified.named_modules(remove_duplicate=False)]
            self.parts = [
                (name, steps_to(name), original_class(part), len(part._modules), own.training, _hooks(own))
                for (name, part), own in zip(module.named_modules(remove_duplicate=False), owns, strict=True)
            ]
            settings = reference.settings(module, child)
            values = [(steps[depth:], follow(module, steps[depth:])) for steps in reference.read_of(settings)]
            self.equal = [(steps, copy.deepcopy(x)) for steps, x in values if _is_literal(x)]
            self.same = [(s, x) for s, x in values if not (_is_literal(x) or tensors_in(x) or inspect.ismethod(x))]
            unlike = [s for s in settings if not alike(follow(module, s[depth:]), follow(reference.model, s))]
            self.unlike = " ".join(".".join(steps) for steps in unlike)
            self.index = next((x for s, x in values if s[-1] == "layer_idx"), 0)
        self.verdict = self.objection or self.changed(module)
        names = [name.removeprefix(f"{child}.") for name in reference.constants if self.frozen is not None]
        self.watch = Watch(module, tensors_in([follow(module, steps_to(name)) for name in names]))

    def changed(self, module: Any) -> str | None:
        """Since `examine`. `torch.compile` follows this, and so compiles again after a change."""
        for name, steps, kind, children, training, hooks in self.parts:
            part = follow(module, steps)
            if name and (not isinstance(part, kind) or original_class(part) is not kind):
                return f"its {name} has changed"
            if len(part._modules) != children:
                return "its submodules have changed"
            if part.training != training:
                return f"it is not in {self.export.verified.mode} mode (call .{self.export.verified.mode}())"
            if name and _hooks(part) != hooks:
                return f"there are hooks on {name}"
        for steps, value in self.equal:
            if follow(module, steps) != value:
                return f"its {'.'.join(steps)} has changed"
        for steps, value in self.same:
            if follow(module, steps) is not value:
                return f"its {'.'.join(steps)} has changed"
        return None

    def traced(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, str | None]:
        """The operator's output, or why there is none. `torch.compile` follows this."""
        if reason := self.objection or self.changed(module):
            return None, reason
        weights = [follow(module, steps) for steps in self.steps]
        any_tensor = [*weights, *tensors_in([args, kwargs]), _PROBE][0]
        if isinstance(inputs := self._inputs(module, args, kwargs, weights, any_tensor), str):
            return None, inputs
        return self._through_cache(
            inputs, lambda x: self.export.traced(x, weights, self.loads, self.unlike, module.raise_on_fallback)
        )

    def called(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, str | None]:
        """The same without the operator, whose dispatch would cost more than all of this."""
        export = self.export
        with export.lock:
            if self.watch is None or not self.watch.holds(module):
                if getattr(module, "_is_replica", False):
                    return None, "it is a replica in DataParallel"
                self.examine(module)
            if self.verdict or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
                return None, self.verdict or "it is being traced by TorchScript"
            # A function mode may be a tracer, such as make_fx, which would not see what an extension does.
            if torch.overrides.has_torch_function_unary(_PROBE):
                return self.traced(module, args, kwargs)
            if type(inputs := self._inputs(module, args, kwargs, self.weights, _PROBE)) is str:
                return None, inputs
            return self._serve(inputs) if self.cache is None else self._through_cache(inputs, self._serve)

    def _serve(self, inputs: Any) -> tuple[Any, str | None]:
        weights, pool = self.weights, self.pool
        call = (self.unlike, torch.get_default_dtype(), torch.is_inference_mode_enabled(), *map(outline, inputs))
        try:
            if not (pool and weights and pool.views == views(weights)):
                pool = self.pool = self.export.pool(weights, inputs)
            elif (repeat := pool.repeats.get(call)) and (
                pool.default_stream is None or torch.accelerator.current_stream() == pool.default_stream
            ):
                return repeat[0](inputs, repeat[1], repeat[2]), None
            return self.export.serve(pool, inputs, weights, self.loads, self.unlike, call), None
        except Unverified as error:
            return None, str(error)

    def _through_cache(self, inputs: Any, serve: Callable[[Any], tuple[Any, str | None]]) -> tuple[Any, str | None]:
        """Serves the call with this layer's tensors in place of the caller's cache, if the task takes one."""
        if (place := self.cache) is None:
            return serve(inputs)
        hidden, like = inputs[0], self.export.reference.inputs[place]
        if not isinstance(hidden, Tensor) or hidden.dim() != 3:
            return None, "its first argument is not a batch of sequences"
        if isinstance(layer := layer_of(inputs[place], self.index, hidden), str):
            return None, layer
        if is_static(layer) != ("length" in like):
            return None, f"its cache is {'static' if is_static(layer) else 'dynamic'}, and the verified one is not"
        tensors = tensors_of(layer, hidden, like)
        output, reason = serve((*inputs[:place], tensors, *inputs[place + 1 :]))
        if reason is None:
            output, tensors = (output, tensors) if is_static(layer) else output
            store(layer, hidden, tensors)
        return output, reason

    def _inputs(self, module: Any, args: Any, kwargs: Any, weights: list[Tensor], any_tensor: Tensor) -> Any:
        """The task's inputs, or why a call in these circumstances is not served."""
        export = self.export
        if export.packs and not (module.frozen if self.frozen is None else self.frozen):
            return "the candidate keeps packed weights (if yours stay as they are, pass or set frozen=True)"
        device, autocast = export.verified.device, export.verified.autocast
        if (torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None) != autocast:
            return f"it is not called under autocast to {autocast}" if autocast else "autocast is on"
        if forward_ad.unpack_dual(any_tensor)[0] is not any_tensor:  # As it is only inside a dual level.
            return "forward-mode tangents may be needed"
        inputs = export.reference.roles[self.role_index].inputs(args, kwargs)
        if torch.is_grad_enabled() and not isinstance(inputs, str):
            return export.gradient_objection(inputs, weights) or inputs
        return inputs


def _hooks(module: nn.Module) -> int:
    return len(module._forward_hooks) + len(module._forward_pre_hooks)


def _is_literal(value: Any) -> bool:
    return all(type(leaf) in SCALARS for leaf in flat(value, "").values()) and type(value) in (
        *SCALARS,
        tuple,
        list,
        dict,
    )


class Accelerated(nn.Module):
    """Stands before the reference's class among the bases, so the weights and `super().forward` are the reference's."""

    raise_on_fallback = False  # Raise `Unverified` where the reference would run.
    _exports: tuple[Patch, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or "forward" not in self.__dict__ or torch.compiler.is_compiling():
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
