"""Finds the values that stand for "masked" or "ignored", which must not count towards a range or a scale."""

import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kernelagent.models.capturing.likeness import attributes
from kernelagent.models.capturing.rounding import is_round, rounded

_MASKED = -9e3
"""-10,000 is the mildest in use, and bfloat16 rounds it to -9,984."""
_RAREST = 0.005
"""A rarer value of that size is an outlier, as a transformer's activations have."""
_MOST_NEGATIVES = 3


class Sentinel(NamedTuple):
    code: str
    masks: list[Tensor]
    """Where it stood, in each call."""


def declared_by(module: nn.Module) -> set[int]:
    """As `ignore_index` and `padding_idx` are."""
    settings = [pair for inner in module.modules() for pair in attributes(inner).items()]
    return {value for name, value in settings if type(value) is int and re.search("ignor|pad.*(id|index)", name)}


def among_integers(tensors: list[Tensor], declared: set[int]) -> list[Sentinel]:
    values = sorted({int(value) for tensor in tensors for value in tensor.unique().tolist()})
    found = declared.intersection(values)
    negatives = [value for value in values if value < 0 and value not in found]
    if len(negatives) <= _MOST_NEGATIVES and all(map(is_round, negatives)):
        found.update(negatives)
    if len(values) > 1 and values[-1] >= 99 and is_round(values[-1]) and values[-2] < 0.8 * values[-1]:
        found.add(values[-1])
    return [Sentinel(str(value), [tensor == value for tensor in tensors]) for value in sorted(found)]


def among_floats(tensors: list[Tensor]) -> list[Sentinel]:
    found = [Sentinel("torch.inf", [tensor.isposinf() for tensor in tensors])]
    low = [tensor <= _MASKED for tensor in tensors]
    if fill := _fill(tensors, low):
        found.append(Sentinel(fill, low))
    else:
        found.append(Sentinel("-torch.inf", [tensor.isneginf() for tensor in tensors]))
    return [sentinel for sentinel in found if any(mask.any() for mask in sentinel.masks)]


def _fill(tensors: list[Tensor], low: list[Tensor]) -> str | None:
    """What the `low` values were filled with. It may have been added to scores, or to another mask."""
    filled = torch.cat([tensor[mask] for tensor, mask in zip(tensors, low, strict=True)])
    if not len(filled):
        return None
    rest = [tensor.masked_fill(mask, 0).nan_to_num(0, 0, 0) for tensor, mask in zip(tensors, low, strict=True)]
    largest = max(float(each.abs().max()) for each in rest if each.numel())
    mildest, usual, lowest = float(filled.max()), float(filled.median()), torch.finfo(filled.dtype).min
    share = len(filled) / sum(tensor.numel() for tensor in tensors)
    if mildest > -10 * largest or mildest > usual / 2.1 or share == 1 or (share < _RAREST and usual > -3e4):
        return None
    if usual == -torch.inf:
        return "-torch.inf"
    return f"torch.finfo({filled.dtype}).min" if rounded(usual) <= 0.99 * lowest else f"{rounded(usual):.1e}"
