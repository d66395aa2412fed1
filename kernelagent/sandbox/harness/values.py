"""Takes a model's arguments and results apart into tensors."""

import base64
import dataclasses
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Outputs = dict[str, Tensor]
"""By a name such as `output[1]`. A Python number is a tensor here too, and its name says what it was."""

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float32}
_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class NotPlain(Exception):
    """An output that could still be computing when it is read."""


class Named(dict[str, Any]):
    """What a step returns, if it has named the leaves itself."""


@dataclasses.dataclass(frozen=True)
class Inputs:
    template: str
    tensors: list[Tensor]
    """Those of the template, and then any that the step takes besides."""
    size: dict[str, int] = dataclasses.field(default_factory=dict)
    """The keywords that `get_inputs` was given. Only a judge knows them."""
    parts: dict[str, tuple[int, tuple[Tensor, ...]]] = dataclasses.field(default_factory=dict)
    """For a judge: by an output's name, the tensor that is written to and the indices of the part that counts."""

    @classmethod
    def split(cls, arguments: list[Any], size: dict[str, int] | None = None) -> "Inputs":
        tensors: dict[int, Tensor] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, Tensor):
                    return None
                tensors[id(value)] = value
                return list(tensors).index(id(value))

        file = io.BytesIO()
        Pickler(file).dump(arguments)
        found = [tensor.detach() for tensor in tensors.values()]
        tensors.clear()  # The class is part of a reference cycle, and would keep them alive.
        return cls(base64.b64encode(file.getvalue()).decode(), found, size or {})

    def arguments(self) -> list[Any]:
        """Unpickles the template, so it is only ever called on one that a judge made."""
        unpickler = _Unpickler(io.BytesIO(base64.b64decode(self.template)))
        unpickler.tensors = self.tensors
        return list(unpickler.load())

    def map(self, change: Callable[[int, Tensor], Tensor]) -> "Inputs":
        return dataclasses.replace(self, tensors=[change(index, tensor) for index, tensor in enumerate(self.tensors)])

    def extended(self, more: list[Tensor]) -> "Inputs":
        return dataclasses.replace(self, tensors=self.tensors + more)


class _Unpickler(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Goes through the base types' own methods, so that no code of a subclass runs."""
    kind = type(value)
    if issubclass(kind, tuple | list):
        items = tuple.__iter__(value) if issubclass(kind, tuple) else list.__iter__(value)
        for index, item in enumerate(items):
            yield from leaves(item, f"{name}[{index}]")
    elif issubclass(kind, dict):
        for key, item in dict.items(value):
            yield from leaves(item, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
        for key, item in vars(value).items():
            yield from leaves(item, f"{name}.{key}")
    else:
        yield name, value


def flatten(output: Any, device: torch.device) -> Outputs:
    outputs = {}
    for name, value in output.items() if type(output) is Named else leaves(output, "output"):
        kind = type(value)
        if kind in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested:
            outputs[name] = value
        elif kind in _NUMBERS:
            outputs[f"{name} (a Python {kind.__name__})"] = torch.tensor(value, dtype=_NUMBERS[kind], device=device)
        elif value is None or kind is str:
            outputs[f"{name} ({value!r:.80})"] = torch.empty(0, dtype=torch.uint8, device=device)
        else:
            what = "sparse or nested tensor" if kind is Tensor else kind.__name__
            raise NotPlain(f"{name} is a {what}, not a plain tensor, a number, or a tuple, list or dict of them")
    return outputs


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} on {tensor.device.type}"


def fingerprint(tensor: Tensor) -> list[int]:
    """Sums of the bits, so that no copy is needed. The second sum tells permutations apart."""
    bits = _bits(tensor)
    return [int(part.sum(dtype=bits.dtype)) for part in (bits, bits[..., : bits.shape[-1] // 2])]


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Unlike `torch.equal`, it takes NaN to equal itself."""
    return torch.equal(_bits(one), _bits(other))


def _bits(tensor: Tensor) -> Tensor:
    plain = tensor.resolve_conj().resolve_neg()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    return (plain if plain.dim() else plain[None]).view(_SAME_SIZE_INTEGER[plain.itemsize])
