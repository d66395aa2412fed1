"""A task takes one layer of a transformers cache as a dict of plain tensors. This takes them out and puts them back."""

from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
_STATIC = ("StaticLayer", "StaticSlidingWindowLayer")
_DYNAMIC = ("DynamicLayer", "DynamicSlidingWindowLayer")


def is_cache(value: Any) -> bool:
    return any(kind.__name__ == "Cache" and kind.__module__.startswith("transformers.") for kind in type(value).__mro__)


def layer_of(cache: Any, index: int, hidden: Tensor) -> Any:
    """The layer that these hidden states are about to be added to, or else why no task can stand for it."""
    if not hasattr(cache, "layers") or getattr(cache, "offloading", True):
        return "its cache is not a static or dynamic one that stays on the device"
    while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    if type(layer).__name__ not in _STATIC + _DYNAMIC or getattr(layer, "record_past", False):
        return f"its cache is made of {type(layer).__name__}"
    if is_static(layer) and not isinstance(getattr(layer, "cumulative_length", None), Tensor):
        return "its static cache is that of an older transformers"
    if is_static(layer) and layer.is_sliding and layer.cumulative_length_int + hidden.shape[-2] > layer.max_cache_len:
        return "its cache's window has begun to slide"
    return layer


def is_static(layer: Any) -> bool:
    return type(layer).__name__ in _STATIC


def tensors_of(layer: Any, hidden: Tensor, like: Tensors) -> Tensors:
    """A static layer allocates at its first call. `like` shows the heads and widths that it will have."""
    if not is_static(layer):
        return {"keys": layer.keys, "values": layer.values} if layer.is_initialized and layer.keys.numel() else {}
    if layer.is_initialized:
        return {"keys": layer.keys, "values": layer.values, "length": layer.cumulative_length}
    shapes = {name: (len(hidden), x.shape[1], layer.max_cache_len, x.shape[3]) for name, x in like.items() if x.dim()}
    empty = {name: hidden.new_zeros(shape, dtype=like[name].dtype) for name, shape in shapes.items()}
    return empty | {"length": hidden.new_zeros((), dtype=torch.int64)}


def store(layer: Any, hidden: Tensor, tensors: Tensors) -> None:
    """`tensors` are those after a call: a static layer's own, which it wrote to, or else longer ones."""
    keys, values, is_new = tensors["keys"], tensors["values"], not layer.is_initialized
    if is_new:
        layer.lazy_initialization(keys, values)
    if not is_static(layer):
        if layer.is_sliding:
            layer.cumulative_length += hidden.shape[-2]
            keys, values = keys[:, :, 1 - layer.sliding_window :], values[:, :, 1 - layer.sliding_window :]
        layer.keys, layer.values = keys, values
        return
    if is_new:
        layer.keys.copy_(keys)
        layer.values.copy_(values)
        layer.cumulative_length.copy_(tensors["length"])
    if layer.is_sliding:
        layer.cumulative_length_int += hidden.shape[-2]
