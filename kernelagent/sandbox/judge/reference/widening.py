"""How is the reference run in a wider type and kept the same function?"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelagent.sandbox.judge.reference.copying import copied


def widened(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    wide = copied(model).double() if dtype == torch.float64 else copied(model).float()
    for module in wide.modules():
        attributes = vars(module)
        plain = {name: value for name, value in attributes.items() if any(map(_is_plain_float, tree_leaves(value)))}
        attributes |= tree_map_only(_is_plain_float, lambda tensor: tensor.to(dtype), plain)
    return wide


def _is_plain_float(value: Any) -> bool:
    return type(value) is Tensor and value.is_floating_point()


@contextmanager
def computing(wide: torch.dtype, own: set[torch.dtype]) -> Iterator[None]:
    """New tensors are `wide`, but an epsilon that is read from a tensor's type stays that of the task's `own` type."""
    before, finfo, rms_norm = torch.get_default_dtype(), torch.finfo, torch.rms_norm
    narrow = next(iter(own)) if len(own) == 1 else torch.float64 if torch.float64 in own else torch.float32

    def own_finfo(dtype: torch.dtype = wide) -> torch.finfo:
        return finfo(narrow if dtype == wide else dtype)

    def own_rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
        # PyTorch computes it in at least float32, and takes that type's epsilon.
        default = finfo(torch.promote_types(narrow, torch.float32)).eps
        return rms_norm(input, normalized_shape, weight, default if eps is None else eps)

    torch.set_default_dtype(wide)
    try:
        with patch.multiple(torch, finfo=own_finfo, rms_norm=own_rms_norm):
            yield
    finally:
        torch.set_default_dtype(before)
