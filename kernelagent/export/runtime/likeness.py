"""The user's classes and functions may be other objects than the embedded ones, so they are compared by content."""

import dis
import functools
import inspect
import weakref
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def alike(one: Any, other: Any, assumed: frozenset[tuple[int, int]] = frozenset()) -> bool:
    """`assumed` holds the pairs whose comparison is under way, since values may refer to themselves."""
    if one is other or (id(one), id(other)) in assumed:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        # Drawn values are weights, which reach the candidate with the others. Indices and masks are structure.
        is_drawn = one.is_floating_point() or one.is_meta or other.is_meta
        return one.shape == other.shape and (is_drawn or torch.equal(one.cpu(), other.cpu()))
    assumed |= {(id(one), id(other))}
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(alike(a, b, assumed) for a, b in zip(one, other, strict=True))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(alike(one[key], other[key], assumed) for key in one)
    if isinstance(one, int | float | str | bytes | set | frozenset):
        return isinstance(other, int | float | str | bytes | set | frozenset) and one == other
    return type(one).__name__ == type(other).__name__ and alike(_content(one), _content(other), assumed)


def _content(value: Any) -> Any:
    match value:
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, _globals_used(value)]
        case CodeType():
            return [value.co_varnames[: value.co_argcount + value.co_kwonlyargcount], _steps(value)]
        case MethodType():  # A module's own state is compared elsewhere.
            return [value.__func__, None if isinstance(value.__self__, nn.Module) else value.__self__]
        case staticmethod() | classmethod() | property():
            return [value.fget if isinstance(value, property) else value.__func__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case type() | ModuleType():
            return value.__name__.rpartition(".")[2]
        case weakref.ref():  # As an RNN has to its weights.
            return []
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return value.tobytes()
    return repr(value) if isinstance(value, nn.Module) or not getattr(value, "__dict__", None) else vars(value)


def _steps(code: CodeType) -> list[tuple[str, Any]]:
    """Not the source, which Python may not have kept. A call compiles in two ways, by where its module was imported."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")]
    operands = [code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval for step in steps]
    return [
        (step.opname.replace("METHOD", "ATTR"), sum(s.offset < to for s in steps) if step.opcode in dis.hasjrel else to)
        for step, to in zip(steps, operands, strict=True)
    ]


def _globals_used(function: FunctionType) -> dict[str, Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    loaded = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    used = {name: value for name, value in function.__globals__.items() if name in loaded}
    names = {name for code in codes for name in code.co_names}
    members = {key: {n: vars(x).get(n) for n in names} for key, x in used.items() if isinstance(x, ModuleType)}
    return {name: [value, members.get(name)] for name, value in used.items()}


def class_difference(kind: type, verified: type) -> str | None:
    if kind.__name__ != verified.__name__:
        return f"is a {kind.__name__}, not a {verified.__name__}"
    for name in sorted({name for base in set(kind.__mro__) ^ set(verified.__mro__) for name in vars(base)}):
        matters = name == "__call__" or not name.startswith(("__", "_abc_"))
        if matters and not alike(*(inspect.getattr_static(each, name, ...) for each in (kind, verified))):
            return f"is another {kind.__name__} than the verified one: its {name} differs"
    return None
