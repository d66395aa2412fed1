"""The top of a task file: imports what the sandbox will be able to import, and copies in the source of the rest."""

import __future__

import inspect
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kernelagent.errors import UsageError
from kernelagent.sandbox.definitions import Definition, bare_function, outside_names, source_of
from kernelagent.sandbox.isolation.confinement.packages import is_installation

_RESERVED = {"get_inputs", "get_init_inputs", "SIZES", "SKIP_VARIANTS", "AUTOCAST", "NO_GRADIENT"}
_TORCH = [("nn", nn), ("F", nn.functional), ("torch", torch)]
_FIND = """
import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(*(spec.submodule_search_locations or [spec.origin]) if spec else [], sep="\\n")
"""


class Namespace:
    def __init__(self, folder: Path, expression: Callable[[Any], str]) -> None:
        """`folder` is the task's, and `expression` spells the constants that copied code uses."""
        self._folder, self._expression = folder.resolve(), expression
        self._bound: dict[str, Any] = {}
        self._imports: set[str] = set()
        self.definitions: list[str] = []
        self.files: set[Path] = set()
        """That the task was made from."""
        self._bind("torch", torch)

    @property
    def imports(self) -> list[str]:
        return sorted(self._imports, key=lambda line: ("__future__" not in line, line.startswith("from"), line))

    def reference(self, value: Any) -> str | None:
        """The task's name for a class, a function or the like. None for what has no name."""
        name = getattr(value, "__name__", None)
        if not isinstance(name, str):
            return None
        for alias, module in _TORCH:
            if vars(module).get(name) is value:
                return f"{self._free(alias, module)}.{name}"
        if self._import_line(name, value):
            return self._free("Original" if name == "Model" else name, value)
        if _definition(value) and name.isidentifier():
            self._bind(name, value)
            return name
        return None

    def _free(self, name: str, value: Any) -> str:
        while self._bound.get(name, value) is not value:
            name += "_"
        self._bind(name, value)
        return name

    def _bind(self, name: str, value: Any) -> None:
        if name in self._bound and (self._bound[name] is value or repr(self._bound[name]) == repr(value)):
            return
        if name in self._bound or name in _RESERVED:
            raise UsageError(f"Its source cannot be copied, since `{name}` would mean two things. {self._advice}")
        self._bound[name] = value
        if line := self._import_line(name, value):
            self._imports.add(line)
        elif isinstance(value, ModuleType):
            raise UsageError(f"It uses the module {value.__name__}, which the task could not import. {self._advice}")
        elif (definition := _definition(value)) and definition.__name__ == name:
            self._copy(definition)
        else:
            self.definitions.append(f"{name} = {self._expression(value)}")

    def _copy(self, definition: Definition) -> None:
        if (source := source_of(definition)) is None:
            raise UsageError(f"Python has not kept the source of {definition.__name__}. Define it in a file.")
        self._note_file(definition.__module__)
        if getattr(sys.modules.get(definition.__module__), "annotations", None) is __future__.annotations:
            self._imports.add("from __future__ import annotations")
        for name, value in outside_names(definition, source).items():
            self._bind(name, value)
        # The task's own Model will take the name.
        self.definitions.append(re.sub(r"\bsuper\(Model, *self\)", "super()", source).rstrip())

    def _import_line(self, name: str, value: Any) -> str | None:
        if isinstance(value, ModuleType):
            if not self._can_import(value.__name__):
                return None
            package, _, last = value.__name__.rpartition(".")
            if last == name:
                return f"from {package} import {name}" if package else f"import {name}"
            return f"import {value.__name__} as {name}"
        home, own = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if not (isinstance(home, str) and isinstance(own, str) and getattr(sys.modules.get(home), own, None) is value):
            return None
        return f"from {home} import {own}{'' if own == name else f' as {name}'}" if self._can_import(home) else None

    def _can_import(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top in ("__main__", "kernelagent"):  # An export does without the latter.
            return False
        if top in sys.stdlib_module_names or top == "torch":
            return True
        if (file := self._note_file(module)) is None:
            return False
        beside = self._folder.joinpath(*module.split("."))
        if file in (beside.with_suffix(".py"), beside / "__init__.py") or any(map(is_installation, file.parents)):
            return True
        return any(file.is_relative_to(place) for place in _found_afresh(top))

    def _note_file(self, module: str) -> Path | None:
        if not (name := getattr(sys.modules.get(module), "__file__", None)):
            return None
        self.files.add(file := Path(name).resolve())
        return file

    @property
    def _advice(self) -> str:
        return "Move its code into an installed package, or into a file beside the task."


def _definition(value: Any) -> Definition | None:
    return value if isinstance(value, type) else None if inspect.ismethod(value) else bare_function(value)


def _found_afresh(package: str) -> list[Path]:
    """Where a new interpreter finds it, without this script's folder and without what was added to `sys.path`."""
    done = subprocess.run([sys.executable, "-Pc", _FIND, package], capture_output=True, text=True, check=False)
    return [Path(line).resolve() for line in done.stdout.splitlines() if line]
