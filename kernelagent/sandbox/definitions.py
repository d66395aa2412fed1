"""Finds the source of a live class or function, also in a notebook, and the outside names that it uses."""

import ast
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

Definition = type | FunctionType


def source_of(definition: Definition) -> str | None:
    """With its decorators, and moved to the left margin. None if Python has not kept it."""
    text = _class_source(definition) if isinstance(definition, type) else None
    if text is None:
        try:
            text = inspect.getsource(definition)
        except (OSError, TypeError, SyntaxError):
            return None
    text = _at_margin(text)
    with suppress(SyntaxError):
        first = ast.parse(text).body[0]
        if isinstance(first, ast.ClassDef | ast.FunctionDef) and first.name == definition.__name__:
            return text
    return None


def outside_names(definition: Definition, source: str) -> dict[str, Any]:
    """What its source takes from its module, or from the function that it was made in."""
    functions = functions_of(definition)
    known = dict(getattr(sys.modules.get(definition.__module__), "__dict__", {}))
    for function in functions:
        known |= function.__globals__
    if isinstance(definition, type):
        known = {base.__name__: base for base in definition.__bases__} | known
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not yet assigned.
                known[name] = cell.cell_contents
    used = _global_names(symtable.symtable(source, "<source>", "exec"))
    return {name: known[name] for name in used if name in known and name not in (definition.__name__, "__class__")}


def functions_of(definition: Definition) -> list[FunctionType]:
    """A function itself, or the methods that a class's body defines, without their decorators."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    bare = (bare_function(member.fget if isinstance(member, property) else member) for member in members)
    prefix = f"{definition.__qualname__}." if isinstance(definition, type) else ""
    return [function for function in bare if function and function.__code__.co_qualname.startswith(prefix)]


def bare_function(value: Any) -> FunctionType | None:
    with suppress(ValueError):  # It wraps itself.
        if callable(value) or isinstance(value, classmethod):
            inner = inspect.unwrap(value)
            return inner if isinstance(inner, FunctionType) else None
    return None


def _class_source(cls: type) -> str | None:
    """`inspect` needs the module's file, which a notebook lacks, and takes the first class of that name."""
    places = [(function.__code__.co_filename, function.__code__.co_firstlineno) for function in functions_of(cls)]
    if not places and not hasattr(sys.modules.get(cls.__module__), "__file__"):
        cells = [name for name in reversed(linecache.cache) if "ipython" in name or "ipykernel" in name]
        places = [(cell, 0) for cell in cells]
    for file, line in places:
        lines = linecache.getlines(file)
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(lines))):
                if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                    start = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                    if not line or start <= line <= (node.end_lineno or 0):
                        return "".join(lines[start - 1 : node.end_lineno])
    return None


def _at_margin(text: str) -> str:
    """Unlike `textwrap.dedent`, it is not put off by a comment or a string that starts further left."""
    margin = text[: len(text) - len(text.lstrip())]
    return "".join(line.removeprefix(margin) for line in text.splitlines(keepends=True)).rstrip() + "\n"


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        # In a class's body, `act = act` reads the global before it makes the attribute.
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() != "function"):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)
