"""PEFT puts its LoRA adapters into a module after that is made, so a task does the same."""

import copy
import sys
from typing import Any

from torch import nn

from kernelagent.errors import UsageError
from kernelagent.models.capturing.spelling import Code, Speller


def without_adapters(module: Any) -> Any:
    """A copy that shares its weights, or the module itself if it has none."""
    if _is_adapted(module):
        return module.get_base_layer()
    if not any(map(_is_adapted, module.modules())):
        return module
    bare = copy.copy(module)
    bare._modules = module._modules | {name: without_adapters(child) for name, child in module.named_children()}
    return bare


def injections(module: nn.Module, speller: Speller) -> list[str]:
    """The constructor's lines. Both factors are drawn, since a factor of zeros would hide the other's faults."""
    if _is_adapted(module):
        raise UsageError("It is a single layer with a LoRA adapter. Capture the module that holds it.")
    layers: dict[str, Any] = {path: layer for path, layer in module.named_modules() if _is_adapted(layer)}
    lines = []
    for name in dict.fromkeys(name for layer in layers.values() for name in layer.r):
        peft, own = sys.modules["peft"], {path: layer for path, layer in layers.items() if name in layer.r}
        first = next(iter(own.values()))
        settings = {
            "target_modules": list(own),
            "r": first.r[name],
            "lora_alpha": first.lora_alpha[name],
            "lora_dropout": getattr(first.lora_dropout[name], "p", 0.0),
            "init_lora_weights": False,
        }
        settings |= {key: True for key in ("use_rslora", "use_dora", "lora_bias") if getattr(first, key).get(name)}
        config = Code(speller.call(peft.LoraConfig, [], settings))
        lines.append(speller.call(peft.inject_adapter_in_model, [config, Code("self"), name], {}))
    return lines


def _is_adapted(module: nn.Module) -> bool:
    return any(kind.__name__ == "LoraLayer" and kind.__module__.startswith("peft.") for kind in type(module).__mro__)
