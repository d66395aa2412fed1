"""A copy of a model that shares nothing with it."""

import copy
from types import CellType, FunctionType
from typing import Any

from torch import nn


def copied(model: nn.Module) -> nn.Module:
    """`deepcopy` keeps functions as they are, so `self.mlp = lambda x: self.fc(x)` would call the original's layer."""
    copies: dict[int, Any] = {}
    twin = copy.deepcopy(model, copies)
    for module in twin.modules():
        attributes = vars(module)
        attributes |= {name: _rebound(f, copies) for name, f in attributes.items() if isinstance(f, FunctionType)}
    return twin


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    def rebind(cell: CellType) -> CellType:
        is_copied = cell != CellType() and id(cell.cell_contents) in copies
        return CellType(copies[id(cell.cell_contents)]) if is_copied else cell

    if not function.__closure__:
        return function
    cells = tuple(map(rebind, function.__closure__))
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
