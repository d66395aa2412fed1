"""Opens the user's files of tensors. Nothing is read until it is asked for, and no error quotes what a file holds."""

import pickle
import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kernelagent.sandbox.judge.refusal import Unfit

Readers = dict[str, Callable[[], Tensor]]


def is_safetensors(path: Path) -> bool:
    """By content: a download's name is often a hash. Eight bytes give the header's length, and the header is JSON."""
    with path.open("rb") as file:
        start = file.read(9)
    return start[8:] == b"{" and start[5:8] == bytes(3)


def open_safetensors(path: Path, option: str) -> Readers:
    from safetensors import SafetensorError, safe_open

    def read(key: str) -> Tensor:
        try:
            tensor: Tensor = file.get_tensor(key)
        except SafetensorError:
            raise Unfit(f"In the {option} file, {key:.120} is of a type that PyTorch does not have.") from None
        return tensor

    try:
        file: Any = safe_open(path, framework="pt")
    except SafetensorError:
        raise Unfit(f"The {option} file is a safetensors file that is damaged or cut short.") from None
    return {key: partial(read, key) for key in file.keys()}  # noqa: SIM118 - it is no dict


def open_checkpoint(path: Path, option: str) -> Any:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        tree_leaves(content)  # As the readers will.
        return content
    except MemoryError:
        raise
    except RecursionError:
        raise Unfit(f"The {option} file holds a container that contains itself, or is nested too deeply.") from None
    except Exception as error:  # noqa: BLE001 - a file that is no checkpoint fails in many ways
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL ([\w.]+) was not", str(error))):
            raise Unfit(
                f"The {option} file holds a {found[1]:.100}, and loading that would run code. Save only tensors, "
                "numbers and plain containers, such as model.state_dict()."
            ) from None
        raise Unfit(
            f"The {option} file is neither safetensors nor a file of torch.save that loads with weights_only. "
            "It may be cut short, a Git LFS pointer, or the index of a sharded checkpoint: pass the shard itself."
        ) from None


def open_weights(path: Path) -> Readers:
    """A checkpoint's nested dicts become dotted keys, less the usual wrapper around the weights."""
    if is_safetensors(path):
        return open_safetensors(path, "--weights")
    content = open_checkpoint(path, "--weights")
    readers = _dotted(content, "")
    for wrapper in ("model", "model_state_dict", "state_dict"):
        if isinstance(content, dict):
            readers = _dotted(content.get(wrapper), "") | readers
    if not readers:
        raise Unfit("The --weights file holds no dict of tensors. Save model.state_dict().")
    return readers


def _dotted(content: Any, prefix: str) -> Readers:
    readers: Readers = {}
    for key, value in content.items() if isinstance(content, dict) else []:
        readers |= {f"{prefix}{key}": value.detach} if isinstance(value, Tensor) else _dotted(value, f"{prefix}{key}.")
    return readers


def convertible(given: Tensor, wanted: Tensor) -> bool:
    """Floats may change their precision, and integers their width. Quantized weights are neither."""
    kinds = [
        (t.is_floating_point(), t.is_floating_point() and t.itemsize == 1, t.is_complex(), t.is_quantized, t.layout)
        for t in (given, wanted)
    ]
    return kinds[0] == kinds[1] and not given.is_meta


def kind(tensor: Tensor) -> str:
    oddity = "meta " if tensor.is_meta else "" if tensor.layout == torch.strided else "sparse "
    return f"{oddity}{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def some(names: list[str]) -> str:
    return ", ".join(f"{name:.120}" for name in names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
