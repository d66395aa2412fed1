"""Is a module that was built anew like the user's, but for the values of its weights?"""

import dis
import enum
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

Summary = dict[str, object]

_INCIDENTAL = {*vars(nn.Module()), "name_or_path"}
_PROVENANCE = {"transformers_version", "model_type", "architectures", "auto_map"}
_ABSENT = "absent"


def attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _INCIDENTAL}


def weights(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def config_settings(value: Any) -> dict[str, Any] | None:
    """The keywords that make a config of transformers again, without the path that it was loaded from."""
    if not any(cls.__module__ == "transformers.configuration_utils" for cls in type(value).__mro__):
        return None
    settings = {key: item for key, item in value.to_diff_dict().items() if key[0] != "_" and key not in _PROVENANCE}
    chosen = {key: getattr(value, f"_{key}", None) for key in ("attn_implementation", "experts_implementation")}
    return settings | {key: item for key, item in chosen.items() if item}


class Likeness:
    def __init__(self, original: nn.Module) -> None:
        self._structure, self._settings = _structure(original), _settings(original)

    def differences(self, built: nn.Module) -> list[str]:
        """An attribute that only one of them has is a cache or a framework's note, or else the outputs will differ."""
        structure, settings = _structure(built), _settings(built)
        pairs = {
            key: (structure.get(key, _ABSENT), self._structure.get(key, _ABSENT)) for key in self._structure | structure
        }
        pairs |= {key: (value, self._settings[key]) for key, value in settings.items() if key in self._settings}
        return [f"{key} is {got!r:.100}, not {wanted!r:.100}" for key, (got, wanted) in pairs.items() if got != wanted]


def _structure(module: nn.Module) -> Summary:
    children = module.named_modules(remove_duplicate=False)
    summary: Summary = {path: type(child).__name__ for path, child in children if path}
    for name, tensor in weights(module).items():
        summary[name] = f"{tensor.dim()}-dimensional"
        summary |= {f"dimension {index} of {name}": size for index, size in enumerate(tensor.shape)}
    return summary


def _settings(module: nn.Module) -> Summary:
    return {
        f"{path}.{name}".lstrip("."): _plain(value)
        for path, child in module.named_modules()
        for name, value in attributes(child).items()
        if not isinstance(value, Tensor | torch.device) and name not in _written_by_calls(child.__class__)
        if not (name == "kwargs" and type(child).__module__.startswith("peft."))  # Where in the model it was put.
    }


@functools.lru_cache(maxsize=256)
def _written_by_calls(cls: type) -> set[str]:
    """The attributes that `forward` and the methods that it calls assign to, such as caches and counters."""
    methods, written = ["forward"], set()
    for name in methods:
        for function in filter(inspect.isfunction, (vars(base).get(name) for base in cls.__mro__)):
            for step in dis.get_instructions(inspect.unwrap(function)):
                if step.opname == "STORE_ATTR":
                    written.add(step.argval)
                elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") and step.argval not in methods:
                    methods.append(step.argval)
    return written


def _plain(value: Any, depth: int = 6) -> object:
    """A class that was copied into the task is another object, so things are compared by name and content."""
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return value if value == value else "nan"
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type) or inspect.isroutine(value):
        return getattr(value, "__name__", None)
    if depth == 0 or isinstance(value, Tensor | nn.Module):
        return "a tensor" if isinstance(value, Tensor) else type(value).__name__
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords], depth - 1)
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    fields = value if isinstance(value, dict) else config_settings(value) or getattr(value, "__dict__", {})
    return {str(key): _plain(item, depth - 1) for key, item in fields.items()}
