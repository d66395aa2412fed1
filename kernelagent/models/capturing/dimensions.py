"""Turns the dimensions that varied from call to call into keywords of `get_inputs`."""

import itertools
import re
from collections import defaultdict
from typing import Any

from torch import Tensor

from kernelagent.models.examples import Call

Series = tuple[int, ...]
"""A dimension's size in each call."""

_USUAL = {1: ["count"], 2: ["batch", "seq"], 3: ["batch", "seq", "width"], 4: ["batch", "channels", "height", "width"]}


class Dimensions:
    def __init__(self, columns: dict[str, list[Any]], examples: list[Call], most: int) -> None:
        """`columns` has each input's value in each call. The model's own `examples` suggest names.

        `most` sizes are listed, unless the ends of the ranges take more.
        """
        self._most = most
        self.keywords: dict[str, Series] = {}
        self._calls = len(next(iter(columns.values()), [None]))
        self._spelt: dict[Series, str] = {}
        self._together: dict[Series, set[Series]] = defaultdict(set)
        names = self._suggest_names(columns, examples)
        varying = [series for series in names if len(set(series)) > 1]
        # Small ones first, since a size is derived from smaller ones.
        for series in sorted(varying, key=lambda each: (min(each) < 1, sum(each))):
            self._spelt[series] = self._derived(series) or self._keyword(series, names[series])
        in_order = (self._spelt[series].partition(" - ")[0] for series in varying)
        self.keywords = {name: self.keywords[name] for name in in_order if name in self.keywords}

    def spell(self, series: Series) -> str:
        return str(series[0]) if len(set(series)) == 1 else self._spelt[series]

    def size(self, call: int) -> dict[str, int]:
        return {name: series[call] for name, series in self.keywords.items()}

    def listed(self) -> list[int]:
        """The calls for `SIZES`, smallest first: all, or else the ends of each range and an even spread."""
        calls = sorted(range(self._calls), key=lambda call: list(self.size(call).values()))
        ends = [series.index(end(series)) for series in self.keywords.values() for end in (min, max)]
        spread = [calls[step * (len(calls) - 1) // (self._most - 1)] for step in range(self._most)]
        chosen = list(dict.fromkeys([*ends, *spread]))[: max(self._most, len(set(ends)))]
        return [call for call in calls if call in chosen]

    def _suggest_names(self, columns: dict[str, list[Any]], examples: list[Call]) -> dict[Series, str]:
        caches = (column for name, column in columns.items() if name.endswith("['keys']") and _is_cache(column[0]))
        names = {tuple(keys.shape[2] for keys in column): "cached" for column in caches}
        for column in columns.values():
            if isinstance(column[0], Tensor):
                shape = list(zip(*(tensor.shape for tensor in column), strict=True))
                for index, series in enumerate(shape):
                    names.setdefault(series, _name(series, index, len(shape), examples))
                    self._together[series].update(shape)
        for name, column in columns.items():
            if type(column[0]) is int:
                names.setdefault(tuple(column), re.sub(r"\W+", "_", name).strip("_"))
        return names

    def _keyword(self, series: Series, name: str) -> str:
        numbered = (f"{name}{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([name], numbered) if each not in self.keywords)
        shift = max(0, 1 - min(series))  # Sizes are positive, and a position may be 0.
        self.keywords[name] = tuple(size + shift for size in series)
        return f"{name} - {shift}" if shift else name

    def _derived(self, series: Series) -> str | None:
        """Two dimensions of one tensor are taken to be free of each other, however their sizes happen to relate."""
        bases = {name: base for name, base in self.keywords.items() if base not in self._together[series]}
        for (one, first), (other, second) in itertools.combinations_with_replacement(bases.items(), 2):
            if series == tuple(a * b for a, b in zip(first, second, strict=True)):
                return f"{one} * {other}"
        for name, base in bases.items():
            factor, offset = series[0] // base[0], series[0] - base[0]
            if series == tuple(factor * size for size in base):
                return f"{factor} * {name}"
            if series == tuple(size + offset for size in base):
                return f"{name} {'+' if offset > 0 else '-'} {abs(offset)}"
        return None


def _is_cache(keys: Any) -> bool:
    return isinstance(keys, Tensor) and keys.dim() == 4


def _name(series: Series, index: int, rank: int, examples: list[Call]) -> str:
    """From the model's token ids, if it takes some, and else from the usual layouts."""
    firsts = [call.tensors[0] for call in examples if call.tensors]
    if firsts and all(tensor.dim() == 2 and not tensor.is_floating_point() for tensor in firsts):
        meanings = {
            "batch": {len(tensor) for tensor in firsts},
            "seq": {tensor.shape[1] for tensor in firsts},
            "tokens": {tensor.numel() for tensor in firsts},
        }
        for name, sizes in meanings.items():
            if sizes == set(series):
                return name
    return _USUAL.get(rank, ["batch", "channels", "depth", "height", "width", *["size"] * rank])[index]
