"""Where could rounding alone change an output? Found by running the truth again on jittered values."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import footprint
from kernelagent.sandbox.harness.dispatching import EagerMode
from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.judge.accuracy.choices import Alternatives
from kernelagent.sandbox.judge.accuracy.domain import factors_of, operator_name
from kernelagent.sandbox.judge.comparison import chunks, gap, is_exact, scale_of
from kernelagent.sandbox.judge.inputs.variants import Variant
from kernelagent.sandbox.judge.reference.reference import Reference

JITTER = 1e-5
_SHIFTED_JITTER = 3e-6
"""At a mean of 100 spreads, it covers a long float32 sum taken in order, and not a variance as E[x²] - E[x]²."""
_SUM_JITTER = 1e-6
"""A few float32 roundings. Cosines of nearly parallel rows move less than that under any jitter of the inputs."""
_PAIRS, PAIRS_FOR_CHOICES = 4, 16
"""The middle one of three tied elements often keeps its place."""
FEWEST_RUNS = 2 * _PAIRS
_COARSE_JITTER, _LEAST_JUMP = 3, 6
"""In epsilons of the half type. A choice is made after a few roundings, and a smaller jump is within the bounds."""


@dataclass
class Ties:
    """Of one output on one input. Its methods give a growing slack: what may be taken off each element's error."""

    reference: Reference
    inputs: Inputs
    name: str
    dtype: torch.dtype
    truth: Tensor
    seed: int
    variant: Variant
    ordinary: float

    @property
    def least_jump(self) -> float:
        """As a relative error. Infinite unless this is a float that is computed in a half type."""
        has_jumps = not is_exact(self.dtype) and self._rounding > JITTER
        return _LEAST_JUMP * self._rounding if has_jumps else math.inf

    def movements(self, output: Tensor) -> Iterator[Tensor]:
        """The most that each element has moved. Opposite jitters cross a threshold on whichever side it lies."""
        slack, pairs, size = self._no_slack(), PAIRS_FOR_CHOICES if self.reference.choices else _PAIRS, JITTER
        if is_exact(self.dtype):
            # A tie is as wide as the rounding, and integers have no bound to allow for that.
            pairs, size = PAIRS_FOR_CHOICES, max(JITTER, self._rounding, self._tf32)
            if "open" in self.reference.choices and output.shape == self.truth.shape:
                self.reference.truth(self.inputs, mode=(alternatives := Alternatives(output, self.truth, 2 * size)))
                yield slack.copy_(alternatives.equal)
            # What PyTorch itself answers is never a fault. Where it differs, the truth has "moved".
            self._widen(slack, self.reference.run(self.inputs)[self.name])
        elif self.reference.dtypes(self.inputs) == {torch.float64} == {self.dtype}:
            size = 1e-12
        elif self.variant.shifted:
            size = _SHIFTED_JITTER
        for pair in range(pairs):
            for signed in (size, -size):
                self._widen(slack, self._jittered(signed, pair))
                yield slack

    def with_rounded_inputs(self) -> Tensor | None:
        """The truth on inputs that are off by one rounding. None unless that is coarser than float32's."""
        size = max(self._rounding, self._tf32)
        return self._jittered(size / 2, 0) if size > JITTER else None

    def jumps(self, pairs: int) -> Iterator[Tensor]:
        """Where a choice, such as that of an expert, is a tie at half precision.

        So coarse a jitter moves every element. But smooth movements under opposite jitters cancel, and a jump does not.
        """
        slack, rms, size = self._no_slack(), scale_of(self.truth, self.ordinary).rms, _COARSE_JITTER * self._rounding
        for pair in range(pairs):
            try:
                up, down = (self._jittered(signed, pair, coarse=True) for signed in (size, -size))
            except Exception:  # noqa: BLE001 - the task's own code, on values that may have left its domain
                return
            if not up.shape == down.shape == self.truth.shape:
                return
            for part, true, one, other in zip(*map(chunks, (slack, self.truth, up, down)), strict=True):
                bend = ((one - true) + (other - true)).abs().nan_to_num_(nan=0, posinf=0).float()
                torch.maximum(part, bend * (bend > self.least_jump * (true.abs() + rms)), out=part)
            if slack.any():
                yield slack
            elif pair + 1 >= _PAIRS:
                return

    @property
    def _rounding(self) -> float:
        types = self.reference.dtypes(self.inputs)
        types |= {torch.bfloat16} if self.reference.settings.precision == "reduced" else set()
        return max((torch.finfo(dtype).eps for dtype in types), default=0)

    @property
    def _tf32(self) -> float:
        return torch.finfo(torch.float16).eps if self.reference.uses_tf32 else 0

    def _no_slack(self) -> Tensor:
        return torch.zeros(self.truth.shape, dtype=torch.float32, device=self.truth.device)

    def _jittered(self, size: float, pair: int, *, coarse: bool = False) -> Tensor:
        """The truth itself, if its type has just been given up for want of memory."""
        like, jitter = {self.name: torch.empty(0, dtype=self.dtype)}, _jitter(size, self.seed + pair, coarse=coarse)
        mode = None
        if self.variant.repeating and (is_exact(self.dtype) or "promised" in self.reference.choices):
            jitter = _jitter_by_value(size, self.seed + pair)
        elif self.variant.repeating and not coarse:
            mode = _JitteredSums(10 * size, self.seed + pair)
        elif (is_exact(self.dtype) or self.reference.choices) and not coarse:
            mode = _JitteredSums(math.copysign(min(abs(size), _SUM_JITTER), size), self.seed + pair)
        try:
            return self.reference.truth(self.inputs, like, jitter, in_weights=coarse, mode=mode)[self.name]
        except torch.OutOfMemoryError:
            if not self.reference.narrow_truth():
                raise
        return self.truth

    def _widen(self, slack: Tensor, moved: Tensor) -> None:
        if moved.shape == self.truth.shape:
            for part, one, other in zip(chunks(slack), chunks(moved), chunks(self.truth), strict=True):
                # Rounded up, so that an element that jumps is excused in full.
                torch.maximum(part, gap(one, other).nan_to_num_(posinf=0).float() * (1 + 1e-6), out=part)


def _jitter(size: float, seed: int, *, coarse: bool) -> Callable[[Tensor], None]:
    generators: dict[torch.device, torch.Generator] = {}

    def jitter(tensor: Tensor) -> None:
        generator = generators.setdefault(tensor.device, torch.Generator(tensor.device).manual_seed(seed))
        for part in chunks(tensor):
            span = part.aminmax() if coarse else None
            part.mul_(torch.empty_like(part).uniform_(-1, 1, generator=generator).mul_(size).add_(1))
            if span:  # A probability must not pass 1.
                part.clamp_(*span)

    return jitter


def _jitter_by_value(size: float, seed: int) -> Callable[[Tensor], None]:
    """Equal values stay equal, so a tie among them is not excused."""
    prime, chance = (1 << 31) - 1, random.Random(seed)
    factor, offset = chance.randrange(1, prime), chance.randrange(prime)

    def jitter(tensor: Tensor) -> None:
        for part in chunks(tensor):
            lots = part.float().view(torch.int32).long().mul_(factor).add_(offset).remainder_(prime)
            part.mul_(lots.double().mul_(2 / prime).sub_(1).mul_(size).add_(1))

    return jitter


class _JitteredSums(EagerMode):
    """Jitters each sum, the more the longer it is, for the rounding errors that no jitter of the inputs shows.

    Those of equal terms add up, and no jitter moves a zero. A norm that follows magnifies this as it does the errors.
    """

    supports_higher_order_operators = True

    def __init__(self, size: float, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._seeds = size, itertools.count(seed << 4)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), operator_name(func)
        first = result[0] if isinstance(result, tuple) else result
        is_new = isinstance(first, Tensor) and not any(each.alias_info for each in func._schema.returns)
        if is_new and first.is_floating_point() and first.numel() and args and isinstance(args[0], Tensor):
            terms = args[0].numel() // first.numel()
            if terms > 1 or name in ("add", "sub") or factors_of(name):
                size = self._size * min(max(terms / 2560, 1), 20)
                generator = torch.Generator(first.device).manual_seed(next(self._seeds))
                for part in chunks(footprint(first)):
                    part.mul_(torch.empty_like(part).bernoulli_(generator=generator).sub_(0.5).mul_(2 * size).add_(1))
        return result
