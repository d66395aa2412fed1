"""Which edits could give each kind of input? For each tensor a few, from the most searching to the mildest."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.judge.comparison import is_exact
from kernelagent.sandbox.judge.inputs import edits
from kernelagent.sandbox.judge.inputs.edits import Edit
from kernelagent.sandbox.judge.inputs.sampler import Sampler

Option = list[Edit]
Ladder = list[Option]
"""The options for one tensor, of which the first that the reference takes is used."""
Draw = list[Ladder]

_MOST_CONSTANTS = 6
_MOST_LEAD = 2048
"""More than the threads of a block, so that each of them starts on a masked value."""


class Proposals:
    """At one size."""

    def __init__(
        self,
        sampler: Sampler,
        own: Inputs,
        weights: list[Tensor],
        constants: Callable[[], list[int]],
        takes: Callable[[Option], bool],
        runs: Callable[[Option], bool],
    ) -> None:
        """`runs`: the reference does not raise. `takes`: its output is finite too."""
        self._sampler, self._constants, self._takes, self._runs = sampler, constants, takes, runs
        self._signed, self._free = "signed" not in sampler.skipped, "unstructured" not in sampler.skipped
        self._repeats = "repeats" not in sampler.skipped
        tensors = {index: tensor for index, tensor in enumerate(own.tensors) if _can_edit(tensor)}
        self._like = {index: torch.empty_like(tensor, device="meta") for index, tensor in tensors.items()}
        self._lengths = sorted({length for tensor in (*own.tensors, *weights) for length in tensor.shape})
        self._continuous = [index for index in tensors if index in sampler.continuous]
        spans = {i: (t.min().item(), t.max().item()) for i, t in tensors.items() if i not in sampler.continuous}
        self._spans: dict[int, tuple[Any, Any]] = {
            index: (low, high)
            for index, (low, high) in spans.items()
            if low == high or (low < high and (self._free or index in sampler.plain))
        }
        """The lowest and highest value of each tensor that is not continuous, and has no structure to keep."""

    def draws(self, variant: str) -> list[Draw]:
        """Each is one call of the candidate."""
        floats: list[int | None] = [*self._continuous] if self._free or not self._continuous else [None]

        def each_float(change: edits.Change) -> list[Draw]:
            return [[[[Edit(target, change)]] for target in floats]]

        makers: dict[str, Callable[[], list[Draw]]] = {
            "unstructured": lambda: [list(self._unstructured())],
            "large_mean": lambda: each_float(partial(edits.shift, sign=1)),
            "negative_mean": lambda: each_float(partial(edits.shift, sign=-1)),
            "zero_rows": lambda: each_float(partial(edits.fill_rows, value=0)),
            "zeros": lambda: each_float(partial(edits.fill, value=0)),
            "ties": lambda: each_float(edits.equalise),
            "minus_inf": lambda: [[self._masked(target) for target in [*floats, *self._blank]]],
            "masks": self._masks,
            "repeats": lambda: [[_repeating(index) for index in self._repeatable]],
            "special_integers": self._special_integers,
        }
        return [draw for draw in makers[variant]() if draw]

    @property
    def _blank(self) -> list[int]:
        """Floats that are all zero: an empty state, or an additive mask that hides nothing."""
        return [
            index for index, span in self._spans.items() if span == (0, 0) and self._like[index].is_floating_point()
        ]

    @property
    def _repeatable(self) -> list[int]:
        return [index for index in self._integers if self._like[index].numel() > 1]

    @cached_property
    def _integers(self) -> dict[int, tuple[int, bool]]:
        """The highest value to try of each, and whether the reference refuses more. Zeros and ones may be a mask."""
        found = {index: self._top(index) for index in self._spans if _is_integer(self._like[index])}
        return {index: top for index, top in found.items() if top[1] or not _is_binary(*self._spans[index])}

    def _top(self, index: int) -> tuple[int, bool]:
        top = own = self._spans[index][1]
        most = torch.iinfo(self._like[index].dtype).max
        for value in sorted({end for n in self._lengths for end in (n - 1, n) if own < end <= most}):
            if not self._runs(_holding(index, value)):
                return top, True
            top = value
        # Nothing bounds it. If it is a length, the full one is the next that some axis has.
        return next((length for length in self._lengths if own <= length <= most), own), False

    def _unstructured(self) -> Iterator[Ladder]:
        signs = [True, False] if self._signed else [False]
        for index, like in self._like.items():
            low, high = self._spans.get(index, (0, 0))
            has_few_floats = like.is_floating_point() and index in self._spans
            if has_few_floats and (low < high or high == 1):
                yield _ladder(index, *(partial(edits.replace_few_values, signed=signed) for signed in signs))
            elif index in self._sampler.plain:
                continue
            elif index in self._continuous or has_few_floats:
                yield _ladder(index, *(partial(edits.redraw, signed=signed) for signed in signs))
            elif index in self._integers:
                yield _ladder(index, *[edits.redraw_integers] * self._repeats, edits.shuffle)

    def _masked(self, target: int | None) -> Ladder:
        shape = self._like[self._continuous[0] if target is None else target].shape
        axes = [-1] if target is None else [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
        starts = [[Edit(target, partial(edits.mask, value=-math.inf, axis=axis))] for axis in axes]
        rows = [[*start, Edit(target, partial(edits.fill_rows, value=-math.inf))] for start in starts[:1]]
        ladder = rows + starts + _ladder(target, partial(edits.mask, value=-math.inf, axis=None))
        # A loss is infinite where a label names a masked class.
        for axis in axes if self._integers and self._repeats and target is not None else []:
            count = min(shape[axis] // 2, _MOST_LEAD)
            lifted = [Edit(index, partial(edits.lift, count=count)) for index in self._integers]
            ladder.append([Edit(target, partial(edits.fill_start, value=-math.inf, axis=axis, count=count)), *lifted])
        return ladder

    def _masks(self) -> list[Draw]:
        """Nothing says which of a mask's two values hides, so each takes both parts."""
        mixed, rows, lows, highs = draws = [[], [], [], []]  # type: ignore[var-annotated]
        for index, (low, high) in self._spans.items():
            if index in self._blank or (_is_integer(self._like[index]) and not _is_binary(low, high)):
                continue
            off, on = (0, high or 1) if low == high else (low, high)
            patterns = itertools.product([-1, None], [(off, on), (on, off)])
            mixed.append(
                _ladder(index, *(partial(edits.mask, value=a, rest=b, axis=axis) for axis, (a, b) in patterns))
            )
            empty, full = (Edit(index, partial(edits.fill_rows, value=value)) for value in (off, on))
            first = [Edit(index, partial(edits.fill_start, value=on, axis=0, count=1))]
            both = [empty, *first] if sum(self._like[index].shape[:1]) > 2 else [empty]
            rows.append([[*mixed[-1][0], *edited] for edited in (both, [empty], [full])])
            for draw, value in ((lows, off), (highs, on)):
                draw += [] if low == high == value else [_ladder(index, partial(edits.fill, value=value))]
        return draws

    def _special_integers(self) -> list[Draw]:
        """As many draws as the smallest tensor needs to hold each of its values once."""
        ladders = []
        for index, (top, bounded) in self._integers.items():
            limits, low = torch.iinfo(self._like[index].dtype), self._spans[index][0]
            ends = [low, top, -top - 1] if bounded else [low, top] + [limits.min, limits.max] * (limits.bits <= 16)
            wanted = dict.fromkeys([*ends, 0, -1, -100, *self._constants()[:_MOST_CONSTANTS]])
            floor = limits.min if self._signed else 0
            values = [value for value in wanted if floor <= value <= limits.max and self._takes(_holding(index, value))]
            ladders.append(
                [self._inserting(index, some, top + 1) for some in _dealt(values, self._like[index].numel())]
            )
        return [[ladder for ladder in draw if ladder] for draw in itertools.zip_longest(*ladders)]

    def _inserting(self, index: int, values: list[int], length: int) -> Ladder:
        once = partial(edits.insert, values=values, length=max(length, 1))
        return _ladder(index, *[partial(edits.scatter, values=values)] * self._repeats, once)


def _dealt(values: list[int], places: int) -> Iterator[list[int]]:
    """Negative ones apart, since -1 and the last index may be one place. A loss needs some label that counts."""
    count = max(1, places // 2)
    for group in [value for value in values if value >= 0], [value for value in values if value < 0]:
        yield from (group[start : start + count] for start in range(0, len(group), count))


def _repeating(index: int) -> Ladder:
    with_gaps = [Edit(index, edits.leave_out), Edit(index, edits.repeat)]
    return [with_gaps, *_ladder(index, edits.repeat, edits.repeat_neighbours)]


def _holding(index: int, value: int) -> Option:
    return [Edit(index, partial(edits.scatter, values=[value]))]


def _ladder(target: int | None, *changes: edits.Change) -> Ladder:
    return [[Edit(target, change)] for change in changes]


def _can_edit(tensor: Tensor) -> bool:
    """PyTorch has few operators for the other types."""
    exact = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    return tensor.numel() > 0 and (tensor.dtype in exact or (tensor.is_floating_point() and tensor.itemsize > 1))


def _is_integer(tensor: Tensor) -> bool:
    return is_exact(tensor.dtype) and tensor.dtype != torch.bool


def _is_binary(low: int, high: int) -> bool:
    return low >= 0 and high <= 1
