"""On what is a candidate checked? Fresh draws of the task's inputs, in several variants."""

import hashlib
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.modules import OnDevice, as_arguments, seed_all
from kernelagent.sandbox.harness.values import Inputs, leaves
from kernelagent.sandbox.judge.comparison import chunks
from kernelagent.sandbox.judge.variants import VARIANTS, Variant
from kernelagent.sandbox.profiling.figures import Size

_SOURCES = {"rand", "randn", "rand_like", "randn_like", "normal", "uniform_", "normal_"}
_CHUNK = 1 << 24
_FEW_VALUES = 16
_SAMPLE = 4096


def derive(seed: int, *labels: object) -> int:
    """A seed for one purpose, from which no other can be worked out."""
    return int.from_bytes(hashlib.sha256(repr((seed, *labels)).encode()).digest()[:7])


class Sampler:
    def __init__(
        self, get_inputs: Callable[..., Any], device: torch.device, dtype: str | None, size: Size, skipped: list[str]
    ) -> None:
        """It studies the inputs at `size`, which is also that of a draw that names none."""
        self._get_inputs, self._device, self.size, self.skipped = get_inputs, device, size, skipped
        self._dtype: torch.dtype | None = getattr(torch, dtype) if dtype else None
        self._draw_on = device
        try:
            first = self._call(1, VARIANTS["own"])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            # It mixes in tensors that live on the CPU, or goes through NumPy.
            self._draw_on = torch.device("cpu")
            first = self._call(1, VARIANTS["own"])
        self.continuous = {index for index, tensor in enumerate(first.tensors) if _is_continuous(tensor)}
        """The input tensors that variants and jitter may change."""
        second = self._call(2, VARIANTS["own"])
        self.changing = {name for name, _ in _literals(first) ^ _literals(second)}
        """The arguments that are no tensors, and change from draw to draw."""
        random_ones = _differing(first, second)
        del second
        # Inputs that never change could be remembered, so each draw scales them a little.
        self._frozen = not random_ones
        # Where signs are turned off, get_inputs itself may not take them.
        reached = random_ones if "signed" in skipped else _differing(first, self._call(1, VARIANTS["signed"]))
        self._out_of_reach = self.continuous & (self.continuous if self._frozen else random_ones) - reached
        self._to_restore = reached - self.continuous

    def draw(self, name: str, seed: int, size: Size | None = None) -> Inputs:
        variant = VARIANTS[name]
        inputs = self._call(seed, variant, size)
        if self._to_restore and name != "own":
            own = self._call(seed, VARIANTS["own"], size).tensors
            inputs = inputs.map(lambda index, tensor: own[index] if index in self._to_restore else tensor)
        chance = random.Random(seed)
        factor = chance.uniform(*(variant.factor or ((0.8, 1.0) if self._frozen else (1.0, 1.0))))

        def finish(index: int, tensor: Tensor) -> Tensor:
            if index not in self._out_of_reach and (index not in self.continuous or factor == 1):
                return tensor
            tensor = exact_copy(tensor)  # The task may keep the original.
            if index in self._out_of_reach:
                _vary(footprint(tensor), variant, chance, index)
            footprint(tensor).mul_(factor)
            return tensor

        return inputs.map(finish)

    def _call(self, seed: int, variant: Variant, size: Size | None = None) -> Inputs:
        size = size or self.size
        seed_all(seed)
        with seeds_ignored(), self._draw_on, OnDevice(self._device), _VariedSources(variant, seed):
            drawn = as_arguments(self._get_inputs(**size))
        return Inputs.split(drawn, size).map(lambda _, tensor: _moved(tensor, self._device, self._dtype))


class _VariedSources(TorchFunctionMode):
    """Varies the random numbers that `get_inputs` starts from, so that the structure it builds on them survives."""

    def __init__(self, variant: Variant, seed: int) -> None:
        super().__init__()
        self._variant, self._chance = variant, random.Random(seed + 1)
        self._numbers = itertools.count()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **{key: value for key, value in (kwargs or {}).items() if key != "generator"})
        if getattr(func, "__name__", "") in _SOURCES and result.is_floating_point() and result.is_contiguous():
            _vary(result.detach().view(-1), self._variant, self._chance, next(self._numbers))
        return result


@contextmanager
def seeds_ignored() -> Iterator[None]:
    """A task that seeds itself would give the same values every time."""
    seeders = [(torch, "manual_seed"), (torch.random, "manual_seed"), (numpy.random, "seed"), (random, "seed")]
    seeders += [(torch.cuda, "manual_seed"), (torch.cuda, "manual_seed_all")]
    with ExitStack() as stack:
        for owner, name in seeders:
            stack.enter_context(patch.object(owner, name, lambda *_, **__: torch.default_generator))
        yield


def _vary(flat: Tensor, variant: Variant, chance: random.Random, number: int) -> None:
    """In place, and with a generator of its own, so that the task's later draws stay what they were."""
    count = flat.numel()
    if variant.outliers:
        _add_outliers(flat, chance, number)
    if variant.negative:
        flat.abs_().neg_()
    if variant.signed:
        generator = torch.Generator(flat.device).manual_seed(chance.getrandbits(63))
        for start in range(0, count, _CHUNK):
            part = flat[start : start + _CHUNK]
            part.mul_(torch.empty_like(part).bernoulli_(generator=generator).mul_(2).sub_(1))
            if variant.ramp:
                low, high = (0.2 + 2.8 * at / count for at in (start, start + len(part)))
                part.mul_(torch.linspace(low, high, len(part), device=part.device))
    if variant.ramp and count:
        # The last of the outliers is the highest value, so here it is the lowest: a minimum cannot drop it either.
        flat[-1] = flat[-1].sign().abs() * -1.25 * flat[-_CHUNK:].abs().max()


def _add_outliers(flat: Tensor, chance: random.Random, number: int) -> None:
    """Two lie at the end, which is in the tail of every axis, so that a maximum or a sum that drops a tail misses them.

    They move up with the tensor's `number`, since those of two tensors would cancel or overflow if they met.
    """
    count = flat.numel()
    end = max(0, count - 2 * number - 2)
    places = [end + 1, end, *chance.sample(range(end), min(14, end))][: count // 4]
    for turn, place in enumerate(places):
        size = chance.uniform(*{0: (28, 32), 1: (8, 16)}.get(turn, (8, 28)))
        flat[place] = flat[place].sign().abs() * (-1) ** turn * size


def _moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    if tensor.layout != torch.strided:
        raise NotImplementedError("get_inputs returns a sparse tensor. Pass its indices and values instead.")
    if dtype and tensor.is_floating_point() and tensor.dtype != dtype:
        return _cast(tensor, dtype, device)
    return tensor if tensor.device == device else exact_copy(tensor, device=device)


def _cast(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A mask of the lowest float32 stays finite, as it would be had it been made in this type."""
    cast, limits = exact_copy(tensor, dtype, device), torch.finfo(tensor.dtype)
    if limits.max > torch.finfo(dtype).max:
        footprint(cast).masked_fill_((footprint(tensor) == limits.min).to(device), torch.finfo(dtype).min)
    return cast


def _is_continuous(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return False
    # Zeros say nothing: a diagonal matrix is nearly all zeros.
    sample = torch.empty(0, device=tensor.device)
    for part in chunks(tensor):
        present = part[part != 0]
        sample = torch.cat([sample, present[:: len(present) // _SAMPLE | 1].float()])
        if len(sample) >= _SAMPLE:
            break
    values = sample.unique()
    # Labels and masks may be floats too. They are whole numbers, or a few values that repeat.
    return not torch.equal(values, values.round()) and len(values) > min(_FEW_VALUES, len(sample) // 2)


def _literals(inputs: Inputs) -> set[tuple[str, str]]:
    found = leaves(inputs.arguments(), "inputs")
    return {(name, Inputs.split([value]).template) for name, value in found}


def _differing(one: Inputs, other: Inputs) -> set[int]:
    pairs = enumerate(zip(one.tensors, other.tensors, strict=False))
    return {index for index, (a, b) in pairs if not torch.equal(a, b)}
