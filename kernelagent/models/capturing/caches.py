"""Spells one layer of a transformers cache as plain tensors, which the block writes to or returns longer."""

from typing import Any

import torch
from torch import Tensor

from kernelagent.models.capturing.dimensions import Dimensions

STATIC = '''class StaticCacheLayer:
    """Stands for transformers' static cache. `length` rows of it are in use, and a call writes its own after those."""

    def __init__(self, tensors):
        self.tensors = tensors

    def get_seq_length(self, *_):
        return self.tensors["length"]

    def update(self, keys, values, *_, **__):
        cache, count = self.tensors, keys.shape[-2]
        rows = cache["length"] + torch.arange(count, device=keys.device)
        cache["length"].add_(count)
        return cache["keys"].index_copy_(2, rows, keys), cache["values"].index_copy_(2, rows, values)'''
DYNAMIC = '''class DynamicCacheLayer:
    """Stands for transformers' dynamic cache, which is empty at first. A call makes longer tensors."""

    def __init__(self, tensors):
        self.tensors = tensors

    def get_seq_length(self, *_):
        return self.tensors["keys"].shape[-2] if self.tensors else 0

    def update(self, keys, values, *_, **__):
        old, new = self.tensors, {"keys": keys, "values": values}
        self.tensors = {name: torch.cat([old.get(name, x.new_empty(0)), x], -2) for name, x in new.items()}
        return self.tensors["keys"], self.tensors["values"]'''


def positioned(cache: str, columns: dict[str, list[Any]], dimensions: Dimensions) -> tuple[list[str], dict[str, str]]:
    """For a static cache: the lines that draw its length, anywhere from first to last, and the inputs that use it."""
    lengths, hidden = columns[f"{cache}['length']"], next(iter(columns.values()))
    tokens = dimensions.spell(tuple(each.shape[-2] for each in hidden))
    capacity = dimensions.spell(tuple(each.shape[2] for each in columns[f"{cache}['keys']"]))
    lines, spelt = [f"length = torch.randint({capacity} - {tokens} + 1, ())"], {f"{cache}['length']": "length"}
    for name, masks in columns.items():
        if all(map(_is_causal, masks, lengths, hidden, columns[f"{cache}['keys']"])):
            shape = ", ".join(dimensions.spell(series) for series in zip(*(x.shape for x in masks), strict=True))
            first, dtype = masks[0], masks[0].dtype
            visible = f"(torch.arange({capacity}) <= length + torch.arange({tokens})[:, None])"
            if dtype != torch.bool:
                visible = f"torch.where({visible}, 0, torch.finfo({dtype}).min).to({dtype})"
            spelt[name] = f"{visible}.expand({shape})" + ".contiguous()" * first.is_contiguous()
    return lines, spelt


def _is_causal(mask: Any, length: Tensor, hidden: Tensor, keys: Tensor) -> bool:
    """Whether it hides the rows after each token's own. It may hide padding too."""
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[2:] != (hidden.shape[-2], keys.shape[2]):
        return False
    rows, columns = (torch.arange(count, device=mask.device) for count in mask.shape[2:])
    visible = mask if mask.dtype == torch.bool else mask == 0
    return bool(visible.any() and not (visible & (columns > length + rows[:, None])).any())
