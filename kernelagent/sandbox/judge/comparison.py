"""How far is one tensor from another? Measured in chunks, relative to the true output's own scale."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kernelagent.sandbox.harness.values import Outputs
from kernelagent.schema.settings import Precision

_SMALLEST_SCALE = 1e-30
"""Below this, float32 nears the numbers that fast math flushes to zero."""
_SMALLEST_MASK = 1000
_ODD = 16
"""How many times its ordinary scale an element must be to have no say in the scale."""


class Scale(NamedTuple):
    rms: float
    mask_level: float | None = None
    """Elements this large are masks or odd rows. They are left out of the RMS, and measured against their own size."""


class Distance(NamedTuple):
    l2: float = 0.0
    """The relative L2 error; for integers, the share that differs."""
    worst: float = 0.0
    """The largest |error| / (|truth| + RMS of truth); for integers, 1 if any differs."""

    def within(self, bound: "Distance") -> bool:
        return self.l2 <= bound.l2 and self.worst <= bound.worst


def bound(dtype: torch.dtype, precision: Precision, own: Distance | None = None, uses_tf32: bool = False) -> Distance:
    """What an output may be off by, given how far PyTorch's own is."""
    if is_exact(dtype):
        return Distance()
    info, own = torch.finfo(dtype), own or Distance()
    if precision == "reduced" or info.bits <= 16:
        eps = max(info.eps, torch.finfo(torch.bfloat16).eps if precision == "reduced" else 0)
        k, least = 3, Distance(2 * eps, 8 * eps)
    elif info.bits == 32:
        k, least = 3 if uses_tf32 else 10, Distance(5e-5, 1e-3)
    else:
        k, least = 10, Distance(1e-10, 1e-8)
    return Distance(max(k * own.l2, least.l2), max(2 * k * own.worst, least.worst))


def is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def alike(one: Outputs, other: Outputs) -> bool:
    return all(distance(tensor, other[name]).within(bound(tensor.dtype, "strict")) for name, tensor in one.items())


def distance(actual: Tensor, truth: Tensor, slack: Tensor | None = None, ordinary: float = 0) -> Distance:
    """`slack` is taken off each element's error. An element that is not finite must be the same in both.

    `ordinary` is as for `scale_of`.
    """
    if actual.shape != truth.shape:
        return Distance(math.inf, math.inf)
    if actual.dtype == truth.dtype and torch.equal(actual, truth):
        return Distance()
    scale = scale_of(truth, ordinary)
    squares = worst = torch.zeros((), dtype=torch.float64, device=truth.device)
    for error, relative in errors(actual, truth, scale, slack):
        squares = squares + _sum_of_squares(error)
        worst = torch.maximum(worst, relative.max().double())
    mean_square = float(squares) / max(truth.numel(), 1)
    return Distance(mean_square if is_exact(actual.dtype) else math.sqrt(mean_square) / scale.rms, float(worst))


def errors(actual: Tensor, truth: Tensor, scale: Scale, slack: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's absolute and relative errors."""
    slacks = chunks(slack) if slack is not None else None
    for got, true in zip(chunks(actual), chunks(truth), strict=True):
        error = gap(got, true)
        if slacks is not None:
            error = error.sub_(next(slacks)).clamp_(min=0).nan_to_num_(nan=math.inf, posinf=math.inf)
        size = 1.0 if is_exact(actual.dtype) else _finite_size(true).add_(scale.rms)
        relative = error / size
        if scale.mask_level:
            error = torch.where(_wide(true).abs() >= scale.mask_level, relative * scale.rms, error)
        yield error, relative


def gap(one: Tensor, other: Tensor) -> Tensor:
    """|one - other|; 0 or 1 for integers; infinite where only one is finite."""
    if is_exact(one.dtype):
        return (one != other).float()
    error = (_wide(one) - _wide(other)).abs()
    if error.max() < math.inf:
        return error
    same = (one == other) | (one.isnan() & other.isnan())
    return error.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(same, 0)


def scale_of(truth: Tensor, ordinary: float = 0) -> Scale:
    """`ordinary`, for an edited input, is the output's RMS on the task's own.

    The scale is then no less, since an output may be all zeros there, and a few huge rows don't raise it.
    """
    if is_exact(truth.dtype) or truth.numel() == 0:
        return Scale(1.0)
    sizes = (_finite_size(part) for part in chunks(truth))
    parts = torch.stack([torch.stack([_sum_of_squares(size), size.max().double()]) for size in sizes]).tolist()
    rms = math.sqrt(sum(squares for squares, _ in parts) / truth.numel())
    if (largest := max(largest for _, largest in parts)) >= _SMALLEST_MASK and (scale := _unmasked(truth, largest)):
        return Scale(max(scale.rms, ordinary), scale.mask_level)
    if ordinary and rms > 2 * ordinary:
        odd, rest = _split(truth, _ODD * ordinary)
        if odd < truth.numel() / 2:
            return Scale(max(rest, ordinary), _ODD * ordinary)
    return Scale(max(rms, ordinary, _SMALLEST_SCALE))


def _unmasked(truth: Tensor, largest: float) -> Scale | None:
    """If many elements hold one huge value, such as -1e9, the scale of the rest: they would drown in it."""
    masked, rms = _split(truth, level := 0.99 * largest)
    return Scale(rms, level) if masked > max(1, truth.numel() // 1000) and 0 < rms < level / 100 else None


def _split(truth: Tensor, level: float) -> tuple[int, float]:
    """How many elements are at least so large, and the RMS of the rest."""
    masked, squares = 0, 0.0
    for part in chunks(truth):
        size = _finite_size(part)
        masked += int((size >= level).sum())
        squares += float(_sum_of_squares(size.masked_fill_(size >= level, 0)))
    return masked, math.sqrt(squares / max(truth.numel() - masked, 1))


def count_not_finite(tensor: Tensor) -> int:
    return sum(int((~part.isfinite()).sum()) for part in _doubtful_chunks(tensor))


def is_finite(tensor: Tensor) -> bool:
    return all(part.isfinite().all() for part in _doubtful_chunks(tensor))


def _doubtful_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Those whose sum is not finite, which is much quicker to see than whether each element is."""
    if not is_exact(tensor.dtype):
        yield from (part for part in map(_wide, chunks(tensor)) if not part.sum().isfinite())


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """In row-major order, and cut at the same places whatever the strides. Views, if it is contiguous."""
    size = 1 << (25 if tensor.is_cuda else 20)
    if tensor.numel() <= size:
        if tensor.numel():
            yield tensor.reshape(-1)
    elif (rows := size // tensor[0].numel()) == 0:
        for row in tensor:
            yield from chunks(row)
    else:
        yield from (part.reshape(-1) for part in tensor.split(rows))


def _wide(tensor: Tensor) -> Tensor:
    """At least float32, in which the difference of two nearby values is exact."""
    return tensor.float() if tensor.itemsize < 4 else tensor


def _sum_of_squares(tensor: Tensor) -> Tensor:
    total: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.float64).square()
    return total


def _finite_size(tensor: Tensor) -> Tensor:
    return _wide(tensor).abs().nan_to_num_(nan=0, posinf=0)
