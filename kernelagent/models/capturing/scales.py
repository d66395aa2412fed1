"""Spells random floats with the sign, mean and spread of those that were seen."""

import math

import torch
from torch import Tensor

from kernelagent.models.capturing.rounding import rounded

_UNIFORM_WIDTH = math.sqrt(12)
"""Of a uniform distribution whose spread is 1."""
_FEWEST_FOR_A_MEAN = 4


def sample_of(tensors: list[Tensor], dtype: torch.dtype = torch.float64) -> Tensor:
    # An odd step, so that it does not keep to some of the channels.
    sample = torch.cat([tensor.flatten()[:: tensor.numel() >> 18 | 1].cpu().to(dtype) for tensor in tensors])
    return sample[sample.isfinite()]


def spell_floats(sample: Tensor, arguments: str) -> str:
    if not sample.any():
        return f"torch.randn({arguments})"
    mean, spread = float(sample.mean()), float(sample.std(correction=0))
    if not _sign(sample):
        return f"torch.randn({arguments}){times(spread)}{_plus(mean) if abs(mean) > 0.25 * spread else ''}"
    if abs(mean) <= 2 * spread or not spread:
        return f"torch.rand({arguments}){times(2 * mean)}"
    width = math.copysign(_UNIFORM_WIDTH * spread, mean)
    return f"torch.rand({arguments}){times(width)}{_plus(mean - width / 2)}"


def spell_with_means(tensors: list[Tensor], arguments: str, shape: list[str]) -> tuple[str, str]:
    """The draw; and, if rows or channels lie around means of their own, a method call that adds those.

    What is NaN in `tensors` is left out.
    """
    sample = sample_of(tensors)
    rank, spread = len(shape), float(sample.std(correction=0)) if len(sample) else 0.0
    every = set(range(rank))
    # Those with fewer means first: channels last, channels first, each sample's channels, rows.
    groupings = [every - {rank - 1}, every - {1}, every - {0, 1}, {rank - 1}] if rank > 1 else []
    for dims in filter(None, groupings):
        large = [each for each in tensors if math.prod(each.shape[dim] for dim in dims) >= _FEWEST_FOR_A_MEAN]
        if not large:
            continue
        means = [each.nanmean(tuple(dims), keepdim=True) for each in large]
        within = float(sample_of([each - mean for each, mean in zip(large, means, strict=True)]).square().mean().sqrt())
        if 0 < 4 * within < spread:
            sizes = ", ".join("1" if dim in dims else size for dim, size in enumerate(shape))
            source, scale = ("rand", _sign(sample) * _UNIFORM_WIDTH) if _sign(sample) else ("randn", 1)
            return (
                f"torch.{source}({arguments}){times(scale * within)}",
                f".add_({spell_floats(sample_of(means), sizes)})",
            )
    return spell_floats(sample, arguments), ""


def times(scale: float) -> str:
    return "" if 0.9 < scale < 1.1 or not scale else f" * {rounded(scale):g}"


def _plus(shift: float) -> str:
    return f" {'+' if shift > 0 else '-'} {rounded(abs(shift)):g}"


def _sign(sample: Tensor) -> int:
    """0 if it has both. A module may need the one sign, as a logarithm does."""
    return 1 if sample.min() >= 0 else -1 if sample.max() <= 0 else 0
