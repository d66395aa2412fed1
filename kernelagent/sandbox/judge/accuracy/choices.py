"""Which of several equal values does an operator name? The first where PyTorch's docs say so, and else any."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from kernelagent.sandbox.harness.dispatching import EagerMode
from kernelagent.sandbox.judge.accuracy.domain import arguments_of, operator_name

_PROMISED = {"argmax", "argmin", "max", "min"}
_ALONG_AN_AXIS = {"topk", "sort", "kthvalue", "median", "nanmedian", "cummax", "cummin"}
_POOLS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
"""With the number of axes that their indices run over."""


class _Choosing(EagerMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.see((args, kwargs))
        result = func(*args, **kwargs)
        name = operator_name(func)
        if name in _ALONG_AN_AXIS | _POOLS.keys() and isinstance(result, tuple) and not kwargs.get("stable"):
            return result[0], self.open(func, args, kwargs, *result)
        if name.startswith("arg") and name in _PROMISED:
            self.promised(result)
        elif name in _PROMISED | {"sort"} and isinstance(result, tuple):
            self.promised(result[1])
        return result

    def see(self, values: Any) -> None:
        """The arguments of each operator."""

    def promised(self, indices: Tensor) -> None:
        """The result of one that takes the first."""

    def open(self, func: Any, args: Any, kwargs: Any, values: Tensor, indices: Tensor) -> Tensor:
        """Returns the indices to go on with."""
        return indices


class Usage(_Choosing):
    """Whether the reference uses the indices of either kind of operator. Show it the outputs too, with `see`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kinds: set[str] = set()
        self.unordered = WeakTensorKeyDictionary()
        """The values of each `topk` that was told not to sort them, and their axis."""
        self._chosen = WeakTensorKeyDictionary()

    def see(self, values: Any) -> None:
        self.kinds |= {self._chosen[t] for t in tree_leaves(values) if isinstance(t, Tensor) and t in self._chosen}

    def promised(self, indices: Tensor) -> None:
        self._chosen[indices] = "promised"

    def open(self, func: Any, args: Any, kwargs: Any, values: Tensor, indices: Tensor) -> Tensor:
        self._chosen[indices] = "open"
        if not (given := arguments_of(func, args, kwargs)).get("sorted", True):
            self.unordered[values] = _axis(given)
        return indices


class Leaning(_Choosing):
    """Breaks every open tie one way, or with the other sign the other way."""

    def __init__(self, sign: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sign = sign
        self._made: list[Tensor] = []

    def open(self, func: Any, args: Any, kwargs: Any, values: Tensor, indices: Tensor) -> Tensor:
        operand, given = args[0], arguments_of(func, args, kwargs)
        flat = _flattened(operand, func).to(torch.float64, copy=True).clamp_(-1e300, 1e300).movedim(_axis(given), -1)
        ramp = torch.linspace(0, self._sign * 1e-9, flat.shape[-1], dtype=torch.float64, device=flat.device)
        flat.addcmul_(flat.abs().add_(1e-200), ramp)
        self._made.append(func(flat.movedim(-1, _axis(given)).reshape(operand.shape), *args[1:], **kwargs)[1])
        return self._made[-1]

    def made(self, output: Tensor) -> bool:
        """Whether this output is the indices of one such operator, and nothing else."""
        return any(torch.equal(indices.flatten(), output.flatten()) for indices in _as_many(self._made, output))


class Alternatives(_Choosing):
    """Finds where a candidate's indices name a value that is equal to the one that the reference's name."""

    def __init__(self, proposed: Tensor, truth: Tensor, rounding: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._proposed, self._truth, self._rounding = proposed, truth, rounding
        self.equal = torch.zeros(truth.shape, dtype=torch.bool, device=truth.device)

    def open(self, func: Any, args: Any, kwargs: Any, values: Tensor, indices: Tensor) -> Tensor:
        if any(torch.equal(each.flatten(), self._truth.flatten()) for each in _as_many([indices], self._truth)):
            given = arguments_of(func, args, kwargs)
            operand, axis = _flattened(args[0], func), _axis(given)
            values = _flattened(values, func)
            values = values.unsqueeze(axis) if values.dim() < operand.dim() else values
            proposed = self._proposed.long().reshape(values.shape)
            inside = proposed.clamp(0, operand.shape[axis] - 1)
            named = operand.gather(axis, inside)
            equal = named == values if given.get("sorted", True) else self._same_set(named, values, axis)
            equal &= inside == proposed
            if operator_name(func) in ("topk", "sort"):
                once = torch.ones((), dtype=torch.int32, device=operand.device).expand(inside.shape)
                equal &= once.new_zeros(operand.shape).scatter_add_(axis, inside, once).gather(axis, inside) == 1
            elif operator_name(func).startswith("cum"):
                here = torch.arange(operand.shape[axis], device=operand.device)
                equal &= (inside.movedim(axis, -1) <= here).movedim(-1, axis)
            self.equal |= equal.reshape(self.equal.shape)
        return indices

    def _same_set(self, named: Tensor, values: Tensor, axis: int) -> Tensor:
        """In any order, so no jitter could tell which place a near tie has moved."""
        near = torch.isclose(named.sort(axis).values, values.sort(axis).values, rtol=self._rounding, atol=0)
        return near.all(axis, keepdim=True).expand(named.shape).clone()


def _as_many(tensors: list[Tensor], output: Tensor) -> Iterator[Tensor]:
    if not output.is_floating_point():
        yield from (tensor.to(output.dtype) for tensor in tensors if tensor.numel() == output.numel())


def _flattened(tensor: Tensor, func: Any) -> Tensor:
    """So that the operator's indices run along one axis."""
    return tensor.flatten(-_POOLS.get(operator_name(func), 1))


def _axis(given: dict[str, Any]) -> int:
    return int(given.get("dim", -1))
