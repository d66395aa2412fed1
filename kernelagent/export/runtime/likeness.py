"""The user's classes and functions may be other objects than the embedded ones, so they are compared by content."""

import bisect
import dis
import functools
import inspect
import weakref
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# A call of `torch.relu` compiles differently where `torch` was imported in another cell of a notebook.
_IDLE_STEPS = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


def alike(one: Any, other: Any, assumed: frozenset[tuple[int, int]] = frozenset()) -> bool:
    """`assumed` holds the pairs whose comparison is under way, since values may refer to themselves."""
    if one is other or (id(one), id(other)) in assumed:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        # Drawn values are weights, which reach the candidate with the others. Indices and masks are structure.
        same_kind = (one.shape, one.dtype) == (other.shape, other.dtype)
        return same_kind and (one.is_floating_point() or torch.equal(one.cpu(), other.cpu()))
    assumed |= {(id(one), id(other))}
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(alike(a, b, assumed) for a, b in zip(one, other, strict=True))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(alike(one[key], other[key], assumed) for key in one)
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one == other
    if type(one).__name__ != type(other).__name__:
        return False
    if isinstance(one, set | frozenset):
        return bool(one == other)
    content = _content(one)
    return content == _content(other) if isinstance(content, str) else alike(content, _content(other), assumed)


def _content(value: Any) -> Any:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, _globals_used(value)]
    if isinstance(value, CodeType):
        return [value.co_varnames[: value.co_argcount + value.co_kwonlyargcount], _steps(value)]
    if isinstance(value, MethodType):
        # A module's own state is compared elsewhere.
        return [value.__func__, None if isinstance(value.__self__, nn.Module) else value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, weakref.ref):  # As an RNN has to its weights.
        return []
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type | ModuleType):
        return value.__name__.rpartition(".")[2]
    if isinstance(value, nn.Module) or not getattr(value, "__dict__", None):
        return repr(value)
    return vars(value)


def _steps(code: CodeType) -> list[tuple[str, Any]]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE_STEPS]
    offsets = [step.offset for step in steps]
    return [
        (
            step.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            bisect.bisect_left(offsets, step.argval) if step.opcode in dis.hasjrel else _operand(code, step),
        )
        for step in steps
    ]


def _operand(code: CodeType, step: dis.Instruction) -> Any:
    return code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval


def _globals_used(function: FunctionType) -> dict[str, Any]:
    names = _names(function.__code__)
    used = {name: function.__globals__[name] for name, is_global in names if is_global and name in function.__globals__}
    for name, module in list(used.items()):
        if inspect.ismodule(module):
            used[name] = [module, {inner: vars(module)[inner] for inner, _ in names if inner in vars(module)}]
    return used


def _names(code: CodeType) -> set[tuple[str, bool]]:
    """Of the attributes and the globals that it uses, with whether each is a global."""
    own = {
        (step.argval, step.opname == "LOAD_GLOBAL") for step in dis.get_instructions(code) if step.opcode in dis.hasname
    }
    return own.union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
