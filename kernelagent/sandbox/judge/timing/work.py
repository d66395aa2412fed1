"""Counts the bytes and FLOPs that a call cannot do without."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from kernelagent.schema.profile import Rates
from kernelagent.schema.settings import Precision

FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "unsafe_split", "unsafe_chunk"}
"""Besides views, the operators that launch nothing."""
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_OVERWRITES = {"copy_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_", "masked_scatter_", "put_"}
_UPDATES = _OVERWRITES - {"copy_"} | {"index_add_", "scatter_add_", "scatter_reduce_"}
"""They touch as much of their first argument as their last one holds."""
_RECURRENT = {"_cudnn_rnn": lambda args: args[1], "mkldnn_rnn_layer": lambda args: args[1:3]}
"""Where each has its weights."""


class Arithmetic(NamedTuple):
    flops: int
    dtype: torch.dtype = torch.float32
    by_cudnn: bool = False


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def arithmetic(func: Any, args: Any, kwargs: Any, result: Any) -> Arithmetic:
    name = func.overloadpacket.__name__
    if name in _RECURRENT:
        weights = sum(weight.numel() for weight in _RECURRENT[name](args) if weight.dim() == 2)
        flops = 2 * weights * args[0].numel() // args[0].shape[-1]
    elif name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("backward")  # It starts with the upstream gradient, and has twice the products.
        batch, heads, _, _ = args[0].shape
        shapes = [(batch, heads, *tensor.shape[2:]) for tensor in args[is_backward:][:3]]
        flops = (1 + is_backward) * sdpa_flop_count(*shapes) // (2 if _is_causal(func, args, kwargs) else 1)
    elif name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        weights = sum(tensor.numel() for tensor in tensors(args) if tensor.dim() == 2 and tensor.is_floating_point())
        flops = 2 * weights * args[0].numel() // args[0].shape[-1] + 4 * args[0].shape[-2] * args[0].numel()
    elif name in ("mv", "addmv", "dot"):
        flops = 2 * args[name == "addmv"].numel()
    elif count := flop_registry.get(func.overloadpacket):
        flops = count(*args, **kwargs, out_val=result)
    else:
        return Arithmetic(0)
    return Arithmetic(flops, args[0].dtype, by_cudnn="convolution" in name or name == "_cudnn_rnn")


def least_seconds(work: Arithmetic, precision: Precision, rates: Rates, tf32: bool) -> float:
    """Where PyTorch itself rounds the operands to TF32, a candidate may use a half type."""
    plain, half = rates.flops["float32"], rates.flops.get("half", 0)
    exact = work.dtype.itemsize > 2 and precision == "strict" and not (tf32 and work.by_cudnn)
    # High by high, high by low and low by high meet `strict`. In float8 the two small ones cost half as much.
    products = 2 if rates.has_float8 else 3
    return work.flops / max(plain, half / products if exact else half)


class Traffic:
    """Follows how much of the inputs and weights is read, and how much of them is overwritten."""

    def __init__(self, given: list[Tensor]) -> None:
        self._sizes = {_home(tensor): tensor.untyped_storage().nbytes() for tensor in tensors(given)}
        self._read: dict[int, dict[int, int]] = {home: {} for home in self._sizes}
        """For each of their storages, the bytes read from each offset on."""
        self._written: dict[int, int] = {}

    def add(self, name: str, arguments: list[Tensor], results: list[Tensor]) -> int:
        """The bytes that this one operator reads and writes."""
        sizes = [
            min(_bytes(tensor), arguments[-1].nbytes) if name in _UPDATES else _bytes(tensor) for tensor in results
        ]
        moved = written = sum(sizes)
        for place, tensor in enumerate(arguments):
            read = _bytes(tensor)
            if place == 0:
                read = 0 if name in _OVERWRITES else min(written, read) if name in _LOOKUPS | _UPDATES else read
            moved += read
            if (reads := self._read.get(_home(tensor))) is not None:
                offset = int(tensor.storage_offset())
                reads[offset] = max(read, reads.get(offset, 0))
        self._written |= {_home(t): size for t, size in zip(results, sizes, strict=True) if _home(t) in self._sizes}
        return moved

    def total(self, output: Any) -> int:
        read = sum(min(sum(reads.values()), self._sizes[home]) for home, reads in self._read.items())
        fresh = {_home(tensor): _bytes(tensor) for tensor in tensors(output) if _home(tensor) not in self._sizes}
        return read + sum((self._written | fresh).values())


def _is_causal(func: Any, args: Any, kwargs: Any) -> bool:
    names = [argument.name for argument in func._schema.arguments]
    return bool((dict(zip(names, args, strict=False)) | kwargs).get("is_causal"))


def _home(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _bytes(tensor: Tensor) -> int:
    """A broadcast tensor has fewer than its shape says."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
