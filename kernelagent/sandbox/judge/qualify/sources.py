"""The code that a task's model runs and that neither the task's files nor torch hold, for the prompt.

Exports hold a digest of each, to notice when that code has changed.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from kernelagent.sandbox.definitions import Definition, bare_function, functions_of, outside_names, source_of
from kernelagent.schema.preparation import ClassSource

MAX_CHARACTERS = 40_000
_MAX_EACH = 12_000
_MAX_DEFINITIONS = 200
_MAX_NUMBERS = 16
_WELL_KNOWN = {"torch", "numpy", "einops", "kernelagent", "kernels", *sys.stdlib_module_names}
_PLUMBING = tuple(
    f"transformers.{name}"
    for name in ("utils", "_internals", "initialization", "configuration_utils", "modeling_layers", "modeling_utils")
)
"""Loading, logging and checkpointing, which would crowd out what computes."""


def class_sources(model: nn.Module, call: Callable[[], object] = lambda: None) -> list[ClassSource]:
    """The model's classes from the top down, then the functions that ran in `call` or that their code may call.

    What is too long is left out.
    """
    waiting: list[Definition] = [cls for module in model.modules() for cls in type(module).__mro__]
    methods = {method for cls in set(waiting) if not _is_known(cls) for method in functions_of(cls)}
    waiting += [
        function for module in model.modules() for value in vars(module).values() if (function := bare_function(value))
    ]
    waiting += [function for function in _functions_run(call) if function not in methods]
    found: dict[str, str] = {}
    seen: set[Definition] = set()
    room = MAX_CHARACTERS
    for definition in waiting:
        if definition in seen or len(seen) > _MAX_DEFINITIONS or _is_known(definition):
            continue
        seen.add(definition)
        if (source := source_of(definition)) is None:
            continue
        if not _is_the_tasks(definition):
            if len(source) > min(room, _MAX_EACH):
                continue
            room -= len(source)
            found[f"{definition.__module__}.{definition.__qualname__}"] = _constants(definition, source) + source
        waiting += _functions_used(definition, source)
    return [ClassSource(name=name, source=source) for name, source in found.items()]


def _functions_run(call: Callable[[], object]) -> Iterator[Definition]:
    """Only running shows which one a table or a config chooses, as for transformers' attention."""
    seen: dict[CodeType, dict[str, Any]] = {}
    before = sys.getprofile()
    sys.setprofile(lambda frame, *_: seen.setdefault(frame.f_code, frame.f_globals))
    try:
        call()
    finally:
        sys.setprofile(before)
    for code, names in seen.items():
        outer, _, method = code.co_qualname.partition(".")
        owner = names.get(outer)
        function = bare_function(vars(owner).get(method) if isinstance(owner, type) else owner)
        if function and function.__code__ is code and not code.co_name.startswith("__"):
            yield function


def _constants(definition: Definition, source: str) -> str:
    """The numbers that it takes from its module. A string there may be a secret, and a long table may be data."""
    lines = []
    for name, value in outside_names(definition, source).items():
        items = value if type(value) in (tuple, list) else [value]
        if 0 < len(items) <= _MAX_NUMBERS and all(type(item) in (bool, int, float) for item in items):
            lines.append(f"{name} = {value!r}\n")
    return "".join(lines) + "\n" * bool(lines)


def _is_known(definition: Definition) -> bool:
    module = definition.__module__ or "builtins"
    return module.partition(".")[0] in _WELL_KNOWN or module.startswith(_PLUMBING)


def _is_the_tasks(definition: Definition) -> bool:
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return file is not None and Path(file).is_relative_to(Path("task").resolve())


def _functions_used(definition: Definition, source: str) -> Iterator[Definition]:
    """Those that the bodies of its functions call. One that is only named may be a default that is never used."""
    names = outside_names(definition, source)
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    for node in (node for function in functions for statement in function.body for node in ast.walk(statement)):
        called = node.func if isinstance(node, ast.Call) else None
        if isinstance(called, ast.Attribute) and called.attr == "apply":
            called = called.value
        value = _resolved(called, names)
        if isinstance(value, type):
            if any(base.__module__ == "torch.autograd.function" for base in value.__mro__):
                yield value
        elif isinstance(value, nn.Module):  # transformers wraps some functions so, to swap them for kernels.
            cells = getattr(type(value).forward, "__closure__", None) or ()
            yield from filter(None, (bare_function(cell.cell_contents) for cell in cells))
        elif function := bare_function(value):
            yield function


def _resolved(node: ast.AST | None, names: dict[str, Any]) -> Any:
    """`rotate` or `ops.rotate`. A lazy module is not made to import anything."""
    if isinstance(node, ast.Attribute) and isinstance(owner := _resolved(node.value, names), ModuleType):
        return vars(owner).get(node.attr)
    return names.get(node.id) if isinstance(node, ast.Name) else None
