"""The task's `Model` as it was verified, and whether a module of the user's is the same or only looks like it."""

import ast
import contextlib
import copy
import enum
import functools
import re
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kernelagent.export.runtime.calls import roles_of
from kernelagent.export.runtime.digests import outdated
from kernelagent.export.runtime.embedding import Files, as_judged
from kernelagent.export.runtime.facts import Size, Verified
from kernelagent.export.runtime.likeness import alike, class_difference
from kernelagent.export.runtime.trees import OWN_FORWARD, SCALARS, Steps, Unset, flat, follow, nesting_of, tensors_in
from kernelagent.sandbox.harness.weights import gather

META = torch.device("meta")
_WHOLE = (Tensor, dict, list, tuple, str, int, enum.Enum, ModuleType)
_CHECKPOINTING = ("gradient_checkpointing", "_gradient_checkpointing_func")  # Of transformers. They change no value.
NO_SETTINGS = frozenset([*vars(nn.Module()), "_exports", "raise_on_fallback", *_CHECKPOINTING])


def steps_to(name: str) -> Steps:
    """For a name that `gather` or `named_modules` gives."""
    return tuple(word or (ast.literal_eval(key),) for word, key in re.findall(r"([^.\[]+)|\[(.+)\]", name))


def original_class(module: nn.Module) -> Any:
    """From before any export patched it."""
    return getattr(type(module), "_unpatched", None) or type(module)


class Reference:
    def __init__(self, files: Files, task: str, verified: Verified) -> None:
        self.verified, self._home = verified, torch.device(verified.device if torch.cuda.is_available() else "cpu")
        with as_judged(self._home):
            torch.set_default_dtype(torch.float32)
            self.task = files.run("__task__.py", task)
            self.default_dtype = torch.get_default_dtype()  # The task may have set one.
        self.model = self.make(self.task.Model, torch.device("cpu"), cast=True)
        self.stored, loose = gather(self.model)
        state = verified.written  # They come last.
        self.names = [name for name in self.stored | loose if name not in state] + state
        self.steps, self.first_state = [steps_to(name) for name in self.names], len(self.names) - len(state)
        # No checkpoint holds these, so a candidate may work them out for itself. An RNN lists its weights again.
        places = {tensor.data_ptr() for tensor in self.stored.values()}
        self.constants = {name: x for name, x in loose.items() if x.data_ptr() not in places and name not in state}
        self.stored = {name: tensor.to(META) for name, tensor in self.stored.items()}
        self.forms = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in self.stored.items()}
        self.model = self.with_weights([(self.stored | loose)[name] for name in self.names])
        self.example = functools.lru_cache(maxsize=256)(self._example)
        self.reads_at = functools.lru_cache(maxsize=None)(self._reads_at)
        self.operations = functools.lru_cache(maxsize=None)(self._operations)
        self.output: Any = "output"  # Its nesting, which is known once it has been seen.
        self.output_constants: dict[str, Any] = {}
        self.is_traceable = verified.outputs == ["output"]
        found = [self.reads_at(**size) for size, _ in verified.listed] or [self.reads_at()]
        self.reads = None if None in found else {steps for each in found for steps in each or ()}
        with as_judged(self._home):
            self.inputs = self.example() or _as_list(self.task.get_inputs())
        self.roles, self.outdated = roles_of(self.model, self.inputs), outdated(verified.sources)

    def arguments(self) -> list[Any]:
        with as_judged(self._home):
            torch.set_default_dtype(self.default_dtype)
            return _as_list(getattr(self.task, "get_init_inputs", list)())

    def make(self, kind: Any, device: torch.device, *, cast: bool) -> Any:
        arguments = self.arguments()
        with as_judged(device), torch.device("cpu"):
            torch.set_default_dtype(self.default_dtype)
            model = kind(*arguments)
        model.requires_grad_(False).train(self.verified.mode == "train")
        return self.cast(model) if cast else model

    def cast(self, model: Any) -> Any:
        """Floating tensors only. `to` would also make complex ones real."""
        casts = {torch.float32: model.float, torch.float16: model.half, torch.bfloat16: model.bfloat16}
        return casts[self.verified.dtype]() if self.verified.dtype else model

    def autocast(self) -> Any:
        """The verified one, for a new thread or the inside of an operator, which do not have the caller's."""
        device, dtype = self.verified.device, self.verified.autocast
        if dtype or torch.is_autocast_enabled(device):
            return torch.autocast(device, dtype, enabled=bool(dtype), cache_enabled=False)
        return contextlib.nullcontext()

    def with_weights(self, weights: list[Tensor]) -> Any:
        swaps = {id(follow(self.model, steps)): x for steps, x in zip(self.steps, weights, strict=True)}
        return copy.deepcopy(self.model, swaps)

    def note_output(self, output: Any) -> None:
        if not self.is_traceable:
            others = {name: x for name, x in flat(output, "output").items() if not isinstance(x, Tensor)}
            self.output, self.output_constants = nesting_of(output, "output"), others
            self.is_traceable = all(x is None or type(x) is str for x in others.values())

    def _example(self, /, **size: int) -> list[Any] | None:
        """The task's own inputs, with tensors that have no memory."""
        try:
            with as_judged(META), META:
                torch.set_default_dtype(self.default_dtype)
                return _as_list(self.task.get_inputs(**size))
        except Exception:  # noqa: BLE001 - the task's own code, which may look at the values that it draws
            return None

    def _on_meta(self, size: Size) -> tuple[Any, Any]:
        """The meta device has no autocast to reconcile dtypes, so there one stands for all."""
        dtype, inputs = self.verified.autocast or self.verified.dtype, self.example(**size)
        casts = {id(x): x.to(dtype) if dtype and x.is_floating_point() else x.detach() for x in tensors_in(inputs)}
        model = self.with_weights([follow(self.model, steps).to(META) for steps in self.steps])
        return model.to(dtype) if self.verified.autocast else model, copy.deepcopy(inputs, casts)

    def _operations(self, changes: tuple[tuple[Steps, Any], ...]) -> list[str] | None:
        """What it does at the listed sizes, with these attributes changed. None if it can't run on the meta device."""
        recorder = _Operations()
        try:
            for size in [size for size, _ in self.verified.listed] or [{}]:
                model, inputs = self._on_meta(size)
                for steps, value in changes:
                    setattr(follow(model, steps[:-1]), steps[-1], value)
                recorder.note([*model.parameters(), *model.buffers(), *tensors_in(inputs)])
                with as_judged(META), META, recorder:
                    recorder.note(flat(model(*inputs), "output"))
        except Exception:  # noqa: BLE001 - the task's own code, on a device that it was not written for
            return None
        return recorder.lines

    def _reads_at(self, /, **size: int) -> set[Steps] | None:
        """The attributes, and their fields, that a call reads. None if it can't run on the meta device."""
        reads: set[Steps] = set()
        model, inputs = self._on_meta(size)
        parts = {steps_to(name): part for name, part in model.named_modules()}
        try:
            for path, part in parts.items():
                part.__class__ = _spy_on(type(part), path, reads)
            with as_judged(META), META:
                self.note_output(model(*inputs))
        except Exception:  # noqa: BLE001 - the task's own code, on a device that it was not written for
            return None
        # What it writes, it works out from the rest. But a number in place of None may be a default of the user's.
        caches = [
            (*path, name)
            for path, part in parts.items()
            for name, after in vars(part).items()
            if name not in NO_SETTINGS and not alike(before := follow(self.model, (*path, name)), after)
            if not (before is None and type(after) in SCALARS)
        ]
        return {steps for steps in reads if steps not in caches and steps[:-1] not in caches}

    def settings(self, module: nn.Module, child: str) -> list[Steps]:
        """The attributes of either, by their place in `Model`. Weights and the module's own `forward` are none."""
        found: list[Steps] = []
        for name, ours in self.model.get_submodule(child).named_modules(remove_duplicate=False):
            path, own = steps_to(f"{child}.{name}"), vars(ours)
            absent = {key for key, x in (ours._parameters | ours._buffers | ours._modules).items() if x is None}
            keys = (
                {*own, *vars(module.get_submodule(name)), *absent} - NO_SETTINGS - ({"forward"} if not name else set())
            )
            found += [(*path, key) for key in sorted(keys) if not isinstance(own.get(key), Tensor)]
        return found

    def inherited(self, module: nn.Module, child: str) -> list[tuple[Steps, type]]:
        """The methods that a call reads, and what else it finds in a class, or nowhere. Each with that class."""
        found: list[tuple[Steps, type]] = [(OWN_FORWARD, original_class(module))]
        for name, part in module.named_modules(remove_duplicate=False):
            path, own = steps_to(f"{child}.{name}"), vars(part) | part._parameters | part._buffers | part._modules
            read = dir(type(part)) if self.reads is None else [x[-1] for x in self.reads if x[:-1] == path]
            for key in sorted({key for key in read if not hasattr(nn.Module, key)} | ({"forward"} if name else set())):
                kind = type(own.get(key, getattr(type(part), key, None)))
                if key not in NO_SETTINGS and kind in ((MethodType,) if key in own else (FunctionType, *SCALARS)):
                    found.append(((*steps_to(name), key), original_class(part)))
        return found

    def read_of(self, settings: list[Steps]) -> list[Steps]:
        """Those of them, or of their fields, that the listed sizes read."""
        if self.reads is None:
            return [steps for steps in settings if follow(self.model, steps) is not Unset]
        return sorted(read for read in self.reads if read in settings or read[:-1] in settings)

    def difference(self, module: nn.Module, child: str, *, same_constants: bool) -> str | None:
        """For a module whose class is a role's. Dtypes and devices are left to each call, since `to` may follow."""
        verified, depth = self.model.get_submodule(child), len(steps_to(child))
        theirs, ours = (dict(each.named_modules(remove_duplicate=False)) for each in (module, verified))
        if list(theirs) != list(ours):
            return (
                f"its submodules are {', '.join(list(theirs)[1:]) or 'none'}, not {', '.join(list(ours)[1:]) or 'none'}"
            )
        for name in list(ours)[1:]:
            if difference := class_difference(original_class(theirs[name]), type(ours[name])):
                return f"its {name} {difference}"
        (stored, loose), (own_stored, own_loose) = gather(module), gather(verified)
        if odd := sorted(stored.keys() ^ own_stored.keys()):
            return f"its weights differ in {', '.join(odd)}"
        firsts: dict[int, Tensor] = {}
        for name, own in (own_stored | own_loose).items():
            if (tensor := (stored | loose).get(name)) is None or tensor.shape != own.shape:
                return f"its {name} has shape {tensor if tensor is None else list(tensor.shape)}, not {list(own.shape)}"
            own_weight, weight = (follow(each, steps_to(name)) for each in (verified, module))
            if firsts.setdefault(id(own_weight), weight) is not weight:
                return f"its {name} is not tied to another weight, as the verified one is"
            if same_constants and f"{child}.{name}".lstrip(".") in self.constants and not _same_values(tensor, own):
                return f"its {name} has other values than the verified one"
        read = [(steps, follow(module, steps[depth:])) for steps in self.read_of(self.settings(module, child))]
        for steps in (steps for steps, x in read if isinstance(x, MethodType) and isinstance(x.__self__, nn.Module)):
            if _is_bound_to_its_owner(module, steps[depth:]) != _is_bound_to_its_owner(self.model, steps):
                return f"its {'.'.join(steps[depth:])} is a method of another module"
        changes = tuple((steps, x) for steps, x in read if not alike(x, follow(self.model, steps)))
        # A layer's place in a cache and a rate of dropping are read, and may still change nothing.
        mild = all(type(x) is float or (type(x) is int and steps[-1] == "layer_idx") for steps, x in changes)
        if changes and not (mild and self.operations(()) and self.operations(changes) == self.operations(())):
            (steps, found), wanted = changes[0], follow(self.model, changes[0][0])
            told = f"is {_brief(found)}, where the verified one is {_brief(wanted)}"
            return f"its {'.'.join(steps[depth:])} {'differs' if _brief(found) == _brief(wanted) else told}"
        return self.outdated

    def first_read(self, unlike: str, size: Size) -> str | None:
        """One of the attributes that differ, if this size reads more of it than the listed ones, as of a padding."""
        if not (unlike and size and self.reads is not None):
            return None
        reads = self.reads_at(**size)
        more = [".".join(steps) + "." for steps in (reads or self.reads) - self.reads]
        found = [name for name in unlike.split() if reads is None or any(x.startswith(f"{name}.") for x in more)]
        return f"its {found[0]} is not the verified one, which may matter at this size" if found else None


def _is_bound_to_its_owner(module: nn.Module, steps: Steps) -> bool:
    return follow(module, (*steps, "__self__")) is follow(module, steps[:-1])


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _brief(value: Any) -> str:
    return f"{value!r:.80}" if type(value) in (*SCALARS, tuple) else getattr(value, "__name__", type(value).__name__)


def _same_values(one: Tensor, other: Tensor) -> bool:
    roughness = max([torch.finfo(x.dtype).eps for x in (one, other) if x.is_floating_point() or x.is_complex()] or [0])
    wide = torch.promote_types(one.dtype, other.dtype)
    return not one.is_meta and torch.allclose(one.to("cpu", wide), other.to("cpu", wide), 4 * roughness, 0, True)


class _Operations(TorchFunctionMode):
    """Writes each call of PyTorch's down, with a number for each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._numbers: dict[int, tuple[int, Tensor]] = {}

    def note(self, value: Any) -> None:
        def spelt(x: Any) -> object:
            return self._numbers.setdefault(id(x), (len(self._numbers), x))[:1] if isinstance(x, Tensor) else x

        self.lines.append(repr({name: spelt(leaf) for name, leaf in flat(value, "").items()}))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.note([torch.overrides.resolve_name(func) or func.__name__, args, kwargs, result])
        return result


def _spy_on(kind: type[nn.Module], path: Steps, reads: set[Steps]) -> type[nn.Module]:
    def __getattribute__(self: nn.Module, name: str) -> Any:
        value = object.__getattribute__(self, "__dict__").get(name)
        if hasattr(value, "__dict__") and not (callable(value) or isinstance(value, _WHOLE)):
            return _Onlooker(value, (*path, name), reads)
        reads.add((*path, name))
        return kind.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__})


class _Onlooker:
    """Stands for a config object, and refuses any other use than the reading of a field."""

    def __init__(self, *seen: Any) -> None:
        self.seen = seen

    def __getattribute__(self, name: str) -> Any:
        target, path, reads = object.__getattribute__(self, "seen")
        reads.add((*path, name))
        return getattr(target, name)

    def _refuse(self, *_: Any) -> Any:
        raise TypeError("it is used as a whole")

    __bool__ = __eq__ = __ne__ = __str__ = _refuse
