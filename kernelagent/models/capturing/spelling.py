"""Spells live values as Python source."""

import dataclasses
import enum
import functools
import inspect
import json
import keyword
import logging
import math
import re
import textwrap
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from kernelagent.errors import UsageError
from kernelagent.models.capturing.construction import recover
from kernelagent.models.capturing.likeness import config_settings
from kernelagent.models.capturing.namespace import Namespace

_WIDTH = 100
_WITH_ATTRIBUTES = """def with_attributes(cls, /, **attributes):
    made = cls.__new__(cls)
    vars(made).update(attributes)
    return made"""


@dataclasses.dataclass
class Code:
    """Stands for a value that is spelt already."""

    text: str


def listed(opening: str, items: Iterable[str], closing: str) -> str:
    """On one line if they fit, and else one to a line."""
    items = list(items)
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return f"{opening}\n{textwrap.indent(''.join(f'{item},{chr(10)}' for item in items), '    ')}{closing}"


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


class Speller:
    def __init__(self, folder: Path, parents: list[nn.Module]) -> None:
        """`parents` may hold the config that an inner module was made from."""
        self.namespace = Namespace(folder, self.spell)
        self._parents = parents

    def spell(self, value: Any) -> str:
        if isinstance(value, Code):
            return value.text
        if isinstance(value, Tensor | numpy.ndarray):
            raise UsageError("It is made from a tensor, and a task holds no values. Have its constructor make it.")
        if isinstance(value, nn.Module):
            positional, keywords = recover(value, self._parents)
            return self.call(type(value), positional.values(), keywords)
        text = self._scalar(value) or self._container(value) or self.namespace.reference(value) or self._object(value)
        if text is None:
            what = "a lambda" if getattr(value, "__name__", "") == "<lambda>" else f"a {type(value).__name__}"
            raise UsageError(f"It is made from {what}, which cannot be written as source. Give another in `init`.")
        return text

    def call(self, function: Any, positional: Iterable[Any], keywords: dict[str, Any]) -> str:
        odd = {key: value for key, value in keywords.items() if not key.isidentifier() or keyword.iskeyword(key)}
        items = [*map(self.spell, positional), *(f"{k}={self.spell(x)}" for k, x in keywords.items() if k not in odd)]
        items += [f"**{self.spell(odd)}"] if odd else []
        return listed(f"{self.spell(function)}(", items, ")")

    def define(self, source: str) -> None:
        if source not in self.namespace.definitions:
            self.namespace.definitions.append(source)

    def _scalar(self, value: Any) -> str | None:
        if isinstance(value, enum.Enum):
            return f"{self.spell(type(value))}.{value.name}"
        if isinstance(value, numpy.generic):
            return self.spell(value.item())
        if isinstance(value, str):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, torch.device):
            return f'torch.device("{value.type}")'
        return repr(value) if value is None or isinstance(value, int | float | bytes | torch.dtype) else None

    def _container(self, value: Any) -> str | None:
        kind = type(value)
        if kind is dict:
            return listed("{", (f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items()), "}")
        if kind is list:
            return listed("[", map(self.spell, value), "]")
        if kind in (tuple, torch.Size):
            return f"({self.spell(value[0])},)" if len(value) == 1 else listed("(", map(self.spell, value), ")")
        if kind in (set, frozenset):
            return f"{kind.__name__}({self.spell(sorted(value, key=repr))})"
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return self.call(kind, value, {})
        if kind is OrderedDict or (isinstance(value, dict) and not dataclasses.is_dataclass(kind)):
            return self.call(kind, [dict(value)], {})
        return None

    def _object(self, value: Any) -> str | None:
        kind = type(value)
        if isinstance(value, functools.partial):
            return self.call(functools.partial, [value.func, *value.args], value.keywords)
        if isinstance(value, logging.Logger):
            return self.call(logging.getLogger, [value.name], {})
        if (settings := config_settings(value)) is not None:
            return self.call(kind, [], settings)
        if isinstance(value, BaseModel):
            return self.call(kind, [], dict(value))
        if inspect.isroutine(value) or isinstance(value, type):
            return None
        held = getattr(value, "__dict__", None)
        if dataclasses.is_dataclass(kind):
            fields = dataclasses.fields(value)
            if (held or {}).keys() <= {field.name for field in fields}:
                return self.call(kind, [], {field.name: getattr(value, field.name) for field in fields if field.init})
        if held is None:
            return None
        if kind.__name__ in ("Namespace", "SimpleNamespace"):
            return self.call(kind, [], held)
        self.define(_WITH_ATTRIBUTES)
        return self.call(Code("with_attributes"), [kind], held)
