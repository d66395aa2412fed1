"""Which edits could give each kind of input? For each tensor a few, from the most searching to the mildest."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.judge.comparison import is_exact
from kernelagent.sandbox.judge.inputs import edits
from kernelagent.sandbox.judge.inputs.edits import Edit

Option = list[Edit]
Ladder = list[Option]
"""The options for one tensor, of which the first that the reference takes is used."""
Draw = list[Ladder]

_MOST_CONSTANTS = 6
_MOST_LEAD = 2048
"""More than the threads of a block, so that each of them starts on a masked value."""


class Probes(NamedTuple):
    """Each runs the reference."""

    constants: Callable[[], list[int]]
    """The integers that it compares with or ignores."""
    runs: Callable[[Option], bool]
    """It does not raise."""
    takes: Callable[[Option], bool]
    """Its output is finite too."""


class Proposals:
    """At one size. The public methods give one draw for each call of the candidate."""

    def __init__(
        self,
        own: Inputs,
        weights: list[Tensor],
        continuous: set[int],
        plain: set[int],
        counters: set[int],
        skipped: list[str],
        probes: Probes,
    ) -> None:
        """`counters` are integers that the module keeps, and that no caller can make negative."""
        self._plain, self._counters, self._probes = plain, counters, probes
        self._signed, self._free, self._repeats = (n not in skipped for n in ("signed", "unstructured", "repeats"))
        tensors = {index: tensor for index, tensor in enumerate(own.tensors) if _can_edit(tensor)}
        self._like = {index: torch.empty_like(tensor, device="meta") for index, tensor in tensors.items()}
        self._lengths = sorted({length for tensor in (*own.tensors, *weights) for length in tensor.shape})
        self._continuous = [index for index in tensors if index in continuous]
        spans = {i: (t.min().item(), t.max().item()) for i, t in tensors.items() if i not in continuous}
        self._spans: dict[int, tuple[Any, Any]] = {
            index: (low, high)
            for index, (low, high) in spans.items()
            if low == high or (low < high and (self._free or index in plain))
        }
        """The lowest and highest value of each tensor that is not continuous, and has no structure to keep."""

    def each_float(self, change: edits.Change) -> list[Draw]:
        return [[_ladder(target, change) for target in self._floats]]

    def minus_inf(self) -> list[Draw]:
        return [[self._masked(target) for target in [*self._floats, *self._blank]]]

    def repeats(self) -> list[Draw]:
        return [[_repeating(index) for index in self._integers if self._like[index].numel() > 1]]

    def unstructured(self) -> list[Draw]:
        return [[ladder for index in self._like if (ladder := self._unstructured(index))]]

    @property
    def _floats(self) -> list[int | None]:
        """Where the structure is to be kept, the random numbers that it is built on."""
        return [*self._continuous] if self._free or not self._continuous else [None]

    @property
    def _blank(self) -> list[int]:
        """Floats that are all zero: an empty state, or an additive mask that hides nothing."""
        return [
            index for index, span in self._spans.items() if span == (0, 0) and self._like[index].is_floating_point()
        ]

    @cached_property
    def _integers(self) -> dict[int, tuple[int, bool]]:
        """The highest value to try of each, and whether the reference refuses more. Zeros and ones may be a mask."""
        found = {index: self._top(index) for index in self._spans if _is_integer(self._like[index])}
        return {index: top for index, top in found.items() if top[1] or not _is_binary(*self._spans[index])}

    def _top(self, index: int) -> tuple[int, bool]:
        top = own = self._spans[index][1]
        most = torch.iinfo(self._like[index].dtype).max
        for value in sorted({end for n in self._lengths for end in (n - 1, n) if own < end <= most}):
            if not self._probes.runs(_holding(index, value)):
                # A cache's last position lies a call's length before its end.
                between = range(top + 1, value)
                return top + bisect_left(between, True, key=lambda n: not self._probes.runs(_holding(index, n))), True
            top = value
        # Nothing bounds it. If it is a length, the full one is the next that some axis has.
        return next((length for length in self._lengths if own <= length <= most), own), False

    def _unstructured(self, index: int) -> Ladder:
        signs = [True, False] if self._signed else [False]
        low, high = self._spans.get(index, (0, 0))
        has_few_floats = self._like[index].is_floating_point() and index in self._spans
        if has_few_floats and (low < high or high == 1):
            return _ladder(index, *(partial(edits.replace_few_values, signed=signed) for signed in signs))
        if index in self._plain:
            return []
        if index in self._continuous or has_few_floats:
            return _ladder(index, *(partial(edits.redraw, signed=signed) for signed in signs))
        return (
            _ladder(index, *[edits.redraw_integers] * self._repeats, edits.shuffle) if index in self._integers else []
        )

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

    def masks(self) -> list[Draw]:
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

    def special_integers(self) -> list[Draw]:
        """As many draws as the smallest tensor needs to hold each of its values once."""
        ladders = []
        for index, (top, bounded) in self._integers.items():
            limits, low = torch.iinfo(self._like[index].dtype), self._spans[index][0]
            ends = [low, top, -top - 1] if bounded else [low, top] + [limits.min, limits.max] * (limits.bits <= 16)
            ends += [top // 2] * (index in self._counters)
            wanted = dict.fromkeys([*ends, 0, -1, -100, *self._probes.constants()[:_MOST_CONSTANTS]])
            least = limits.min if self._signed and index not in self._counters else 0
            values = [
                value for value in wanted if least <= value <= limits.max and self._probes.takes(_holding(index, value))
            ]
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
