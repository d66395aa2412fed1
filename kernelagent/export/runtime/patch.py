"""Decides, for one export and one module, whether a call is served, and notices when the module changes."""

import collections
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from kernelagent.export.runtime.caches import is_static, layer_of, store, tensors_of
from kernelagent.export.runtime.calls import Role
from kernelagent.export.runtime.candidates import Pool
from kernelagent.export.runtime.facts import Unverified
from kernelagent.export.runtime.likeness import alike
from kernelagent.export.runtime.reference import original_class, steps_to
from kernelagent.export.runtime.repeats import call_key
from kernelagent.export.runtime.serving import Export
from kernelagent.export.runtime.trees import SCALARS, Steps, flat, follow, mark, tensors_in
from kernelagent.export.runtime.watch import GLOBAL_HOOKS, Watch

_PROBE = torch.empty(0, device="cpu")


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
        self.inherited: list[tuple[Steps, type]] = []
        self.is_direct = role.is_direct
        self.examine(module)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": None, "weights": [], "pool": None}

    def examine(self, module: Any) -> None:
        """Compares it with the verified one, and notes what `changed` is to look at from now on."""
        reference, interned = self.export.reference, self.export.interned
        child, self.pool, self.weights = reference.roles[self.role_index].child, None, []
        depth, verified = len(steps_to(child)), reference.model.get_submodule(child)
        self.objection = self.standing or reference.difference(module, child, same_constants=self.frozen is not None)
        if not self.objection:
            self.steps = interned(steps[depth:] for steps in reference.steps)
            self.weights = [follow(module, steps) for steps in self.steps]
            owns = [own for _, own in verified.named_modules(remove_duplicate=False)]
            self.parts = interned(
                (name, steps_to(name), original_class(part), len(part._modules), own.training, _hooks(own))
                for (name, part), own in zip(module.named_modules(remove_duplicate=False), owns, strict=True)
            )
            settings = reference.settings(module, child)
            values = [(steps[depth:], follow(module, steps[depth:])) for steps in reference.read_of(settings)]
            self.literals = interned(steps for steps, x in values if _is_literal(x))
            self.values = tuple(copy.deepcopy(x) for _, x in values if _is_literal(x))
            self.same = [(s, x) for s, x in values if not (_is_literal(x) or tensors_in(x) or inspect.ismethod(x))]
            if not self.inherited:  # Only once, since a class that has changed may be the verified model's too.
                self.inherited = interned(reference.inherited(module, child))
                self.marks = tuple(mark(module, *each) for each in self.inherited)
            unlike = [s for s in settings if not alike(follow(module, s[depth:]), follow(reference.model, s))]
            self.unlike = " ".join(".".join(steps) for steps in unlike)
            self.index = next((x for s, x in values if s[-1] == "layer_idx"), 0)
        self.verdict = self.objection or self.changed(module)
        names = [name.removeprefix(f"{child}.") for name in reference.constants]
        self.watch = Watch(module, tensors_in([follow(module, steps_to(name)) for name in names]), self.inherited)

    def changed(self, module: Any) -> str | None:
        """Since `examine`. `torch.compile` follows this, and so compiles again after a change."""
        for name, steps, kind, children, training, hooks in self.parts:
            part = follow(module, steps)
            if name and type(part) is not kind and original_class(part) is not kind:
                return f"its {name} has changed"
            if len(part._modules) != children:
                return "its submodules have changed"
            if part.training != training:
                return f"it is not in {self.export.verified.mode} mode (call .{self.export.verified.mode}())"
            if name and _hooks(part) != hooks:
                return f"there are hooks on {name}"
        for steps, value in zip(self.literals, self.values, strict=True):
            if follow(module, steps) != value:
                return f"its {'.'.join(steps)} has changed"
        for steps, value in self.same:
            if follow(module, steps) is not value:
                return f"its {'.'.join(steps)} has changed"
        for (steps, kind), value in zip(self.inherited, self.marks, strict=True):
            if mark(module, steps, kind) != value:
                return f"its {'.'.join(steps)} has changed"
        if len(self.parts) > 1 and (GLOBAL_HOOKS[0] or GLOBAL_HOOKS[1]):
            return "there are hooks on all modules"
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
            watch, pool = self.watch, self.pool
            if pool and watch and watch.key and module is watch.module:
                is_direct = self.is_direct and not kwargs
                inputs = args if is_direct else export.reference.roles[self.role_index].inputs(args, kwargs)
                if repeat := pool.repeats.get(watch.key(inputs)):
                    return repeat(*inputs), None
            if watch is None or not watch.holds(module):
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
        repeats = self.pool.repeats if self.pool and self.cache is not None else None  # A cache has no key until here.
        if repeats and (repeat := repeats.get(self._key(inputs))):
            return repeat(*inputs), None
        try:
            pool = self.pool = self.export.pool(self.weights, inputs)
            return self.export.serve(pool, inputs, self.weights, self.loads, self.unlike, self._key), None
        except Unverified as error:
            return None, str(error)

    def _key(self, inputs: Any) -> bytes | None:
        if (watch := self.watch) is None:  # Another thread has moved the module.
            return None
        on_gpu = self.export.verified.device == "cuda"
        watch.key = watch.key or functools.partial(call_key(), watch.fields, (self.weights, self.unlike), on_gpu)
        return watch.key(inputs)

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
