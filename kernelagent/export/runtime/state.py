"""Is the model as it was verified, and has it changed since the candidate was made from it?"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kernelagent.export.runtime.attributes import Summaries, changed_between, own_attributes, summaries, tables_in
from kernelagent.export.runtime.inputs import tensor_difference
from kernelagent.export.runtime.matching import Keys, matcher_of, outdated
from kernelagent.sandbox.harness.weights import State, gather


class Blueprint(NamedTuple):
    """What the candidate takes for granted and no weight conveys: the submodules, their hooks and their settings."""

    structure: dict[str, object]
    attributes: Summaries

    @classmethod
    def of(cls, model: nn.Module) -> "Blueprint":
        structure: dict[str, object] = {"the set of weights": sorted(gather(model)[0]), **hook_counts(model)}
        for prefix, module in model.named_modules():
            if module is not model:
                structure[prefix] = type(module).__qualname__
            structure[f"the set of modules in {prefix or 'the model'}"] = list(module._modules.keys())
        return cls(structure, summaries(model))


def hook_counts(model: nn.Module) -> dict[str, object]:
    return {
        f"the set of hooks on {prefix}": len(module._forward_hooks) + len(module._forward_pre_hooks)
        for prefix, module in model.named_modules()
        if module is not model
    }


def named_state(model: Any) -> State:
    """The model's weights, by the names that the task's `Model` has for them."""
    stored, loose = ({model._exported_prefix + name: x for name, x in part.items()} for part in gather(model))
    return stored, loose


def state_objection(model: Any, original: Blueprint) -> str | None:
    verified = model._exported.verified
    if getattr(model, "_is_replica", False):
        return "it is a replica in DataParallel"
    # A model with a `train` of its own may keep some parts in the other mode on purpose.
    modules = model.modules() if type(model).train is nn.Module.train else [model]
    if any(module.training != (verified.mode == "train") for module in modules):
        return f"the model is not in {verified.mode} mode (call .{verified.mode}())"
    now = Blueprint.of(model)
    if changed := [name for name, part in original.structure.items() if now.structure.get(name) != part]:
        return f"{changed[0]} has changed from what was verified"
    stored, loose = named_state(model)
    for name, tensor in (stored | loose).items():
        if name in verified.weights and (objection := tensor_difference(tensor, verified.weights[name])):
            return f"{name} {objection}"
    if any(type(tensor) is not Tensor for tensor in stored.values()):
        return "a weight is not a plain tensor"
    return outdated(model._exported) or _attribute_objection(
        model, changed_between(original.attributes, now.attributes)
    )


def _attribute_objection(model: Any, changed: list[tuple[str, str]]) -> str | None:
    """What would keep a module from being patched keeps it from the candidate afterwards too."""
    program, child = model._exported, model._exported_prefix.removesuffix(".")
    if changed and (difference := matcher_of(program).settings_difference(model, child, changed)):
        return difference
    return matcher_of(program).weights_difference(model, child) if hasattr(model, "_exported_original") else None


def unlike_settings(model: Any, original: Blueprint) -> Keys:
    """The attributes that differ in a model with no objection. No listed size reads them, but another may."""
    program, child = model._exported, model._exported_prefix.removesuffix(".")
    if not program.verified.spans:
        return []
    if hasattr(model, "_exported_original"):
        keys = matcher_of(program).setting_keys(model, child)
    else:
        keys = changed_between(original.attributes, summaries(model))
    return matcher_of(program).unlike(model, child, keys) if keys else []


def weight_devices(model: nn.Module) -> list[torch.device]:
    return list({tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())})


class Watch:
    """Notices a replaced, moved or updated weight, module or setting. It runs on every call."""

    def __init__(self, model: nn.Module) -> None:
        tables: list[Any] = []
        for module in model.modules():
            tables += [vars(module), module._parameters, module._buffers, module._modules]
            tables += [] if module is model else [module._forward_hooks, module._forward_pre_hooks]
            tables += [table for value in own_attributes(module).values() for table in tables_in(value)]
        tables = list({id(table): table for table in tables}.values())  # Submodules share a config.
        values = (value for table in tables for value in (table if isinstance(table, list | tuple) else table.values()))
        self.tensors = [value for value in values if isinstance(value, Tensor)]
        self._empty = [table for table in tables if isinstance(table, dict | list) and not table]
        self._tables = [table for table in tables if isinstance(table, dict | list) and table]
        self._copies = [dict(table) if isinstance(table, dict) else list(table) for table in self._tables]
        plain = [x for x in self.tensors if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided]
        self._stamps = [(x, x.data_ptr(), None if x.is_inference() else x._version) for x in plain]
        # While the old memory is held, new memory cannot have its address.
        self._held = [tensor.detach() for tensor in plain]

    def unchanged(self) -> bool:
        try:
            # One loop in C, which looks no further at an object that is still the same one.
            if self._tables != self._copies or any(self._empty):
                return False
        except (RuntimeError, ValueError):  # Another tensor or array, which has no truth value.
            return False
        for tensor, address, version in self._stamps:
            if tensor.data_ptr() != address or (version is not None and tensor._version != version):
                return False
        return True
