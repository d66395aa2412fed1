"""Notices that a module has changed, between one eager call and the next."""

import operator
from typing import Any

from torch import Tensor, nn

from kernelagent.export.runtime.candidates import Keying
from kernelagent.export.runtime.reference import NO_SETTINGS
from kernelagent.export.runtime.trees import Steps

GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)


class Watch:
    """Notices, with a few loops in C, that a submodule, a hook, a weight or a setting was added or replaced."""

    def __init__(self, module: nn.Module, constants: list[Tensor], inherited: list[tuple[Steps, type]]) -> None:
        self.module = module
        self._tables: list[Any] = [*GLOBAL_HOOKS]
        self._entries: list[tuple[Any, Any, Any]] = []
        for part in module.modules():
            self._add(vars(part), [key for key in vars(part) if key == "training" or key not in NO_SETTINGS], 3)
            for table in (part._parameters, part._buffers, part._modules):
                self._add(table, list(table), 0)
            self._tables += [] if part is module else [part._forward_hooks, part._forward_pre_hooks]
        for steps, own in inherited:
            for kind in own.__mro__:
                if steps[-1] in vars(kind):
                    self._entries.append((vars(kind), steps[-1], vars(kind)[steps[-1]]))
                    break
                self._tables.append(vars(kind))
        self._lengths = list(map(len, self._tables))
        self._owners, self._keys, self._values = zip(*self._entries, strict=True)
        self._versions = [(x, x._version) for x in constants if not x.is_inference()]
        parts = self._tables, self._lengths, self._owners, self._keys, self._values, [x for x, _ in self._versions]
        self.fields = tuple(map(tuple, parts))
        self.key: Keying | None = None
        """`call_key`, given all but the inputs."""

    def _add(self, table: Any, keys: Any, depth: int) -> None:
        self._tables.append(table)
        for key in keys:
            self._entries.append((table, key, value := table[key]))
            inner = value if isinstance(value, dict | list) or callable(value) else getattr(value, "__dict__", None)
            if depth and isinstance(inner, dict | list) and not any(inner is seen for seen in self._tables):
                self._add(inner, list(inner if isinstance(inner, dict) else range(len(inner)))[:256], depth - 1)

    def holds(self, module: nn.Module) -> bool:
        try:
            return (
                module is self.module
                and [*map(len, self._tables)] == self._lengths
                and all(map(operator.is_, map(operator.getitem, self._owners, self._keys), self._values))
                and (not self._versions or all(x._version == version for x, version in self._versions))
            )
        except KeyError:
            return False
