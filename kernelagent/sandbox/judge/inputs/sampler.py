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
from torch.utils.weak import WeakTensorKeyDictionary

from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.modules import OnDevice, as_arguments, seed_all
from kernelagent.sandbox.harness.values import Inputs, leaves
from kernelagent.sandbox.judge.comparison import chunks
from kernelagent.sandbox.judge.inputs.edits import Edit
from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.sandbox.judge.inputs.variants import VARIANTS, Variant
from kernelagent.schema.profile import Size

_SOURCES = {"rand", "randn", "rand_like", "randn_like", "normal", "uniform_", "normal_"}
_KEEP_PLAIN = {"to", "cuda", "half", "bfloat16", "float", "double", "bool", "int", "long", "mul", "div", "gt", "lt"}
"""With a number for its other argument, none of these gives independent values a structure."""
_FEW_VALUES = 16
_SAMPLE = 4096
SEED = 7
"""Of the draws that are made before any candidate."""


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
        self.edits: dict[str, dict[str, list[list[Edit]]]] = {}
        """Those that the reference takes: by variant and size, one list for each call that a candidate gets."""
        self.complete: Callable[[Inputs, int], Inputs] = lambda inputs, _: inputs
        """Adds what the step takes beside forward's arguments, under a seed."""
        self._kept: Inputs | None = None
        self._draw_on = device
        try:
            first, plain = self._study()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            # It mixes in tensors that live on the CPU, or goes through NumPy.
            self._draw_on = torch.device("cpu")
            first, plain = self._study()
        self.plain = plain
        """The input tensors that are seen to be independent random numbers, and nothing more."""
        self.continuous = {index for index, tensor in enumerate(first.tensors) if is_continuous(tensor)}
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
        """Consecutive seeds go through a variant's `calls`."""
        variant = VARIANTS[name]
        if variant.edited:
            calls = self._calls(name, size) or [[]]
            return self.edited(self.draw("own", seed, size), calls[seed % len(calls)], seed)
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

        return self.complete(inputs.map(finish), seed)

    def kept(self, size: Size | None = None) -> Inputs:
        """The task's own draw under `SEED`. The last one is kept, since a large one takes a while."""
        if self._kept is None or self._kept.size != (size or self.size):
            self.forget()
            self._kept = self.draw("own", SEED, size)
        return self._kept

    def forget(self) -> None:
        self._kept = None

    def calls(self, name: str, size: Size) -> int:
        """How many draws it takes to show all of a variant."""
        return len(self._calls(name, size)) if VARIANTS[name].edited else 1

    def edited(self, own: Inputs, edits: list[Edit], seed: int) -> Inputs:
        """`own` is the task's own draw under this seed, and stays as it is."""
        tensors, chance = list(own.tensors), random.Random(seed + 2)
        if at_sources := [edit for edit in edits if edit.target is None]:

            def change(source: Tensor) -> None:
                for edit in at_sources:
                    edit.apply(source, chance)

            varied = self._drawn(seed, _VariedSources(change), own.size).tensors
            tensors = [varied[index] if index in self.continuous else each for index, each in enumerate(tensors)]
        for index in {edit.target for edit in edits if edit.target is not None}:
            tensors[index] = exact_copy(tensors[index])
        for edit in edits:
            if edit.target is not None:
                edit.apply(tensors[edit.target], chance)
        return own.map(lambda index, _: tensors[index])

    def _calls(self, name: str, size: Size | None) -> list[list[Edit]]:
        return self.edits.get(name, {}).get(named(size or self.size), [])

    def _study(self) -> tuple[Inputs, set[int]]:
        arguments = self._arguments(1, sources := _PlainSources(), self.size)
        plain = {leaf.data_ptr() for _, leaf in leaves(arguments, "inputs") if sources.is_plain(leaf)}
        drawn = Inputs.split(arguments, self.size)
        places = [tensor.data_ptr() if tensor.layout == torch.strided else None for tensor in drawn.tensors]
        found = {index for index, place in enumerate(places) if place in plain and places.count(place) == 1}
        return self._moved(drawn), found

    def _call(self, seed: int, variant: Variant, size: Size | None = None) -> Inputs:
        chance, numbers = random.Random(seed + 1), itertools.count()
        sources = _VariedSources(lambda source: _vary(source.view(-1), variant, chance, next(numbers)))
        return self._drawn(seed, sources, size)

    def _drawn(self, seed: int, sources: "_VariedSources", size: Size | None) -> Inputs:
        size = size or self.size
        return self._moved(Inputs.split(self._arguments(seed, sources, size), size))

    def _arguments(self, seed: int, sources: "_VariedSources", size: Size) -> list[Any]:
        seed_all(seed)
        with seeds_ignored(), self._draw_on, OnDevice(self._device), sources:
            return as_arguments(self._get_inputs(**size))

    def _moved(self, inputs: Inputs) -> Inputs:
        return inputs.map(lambda _, tensor: _moved(tensor, self._device, self._dtype))


class _VariedSources(TorchFunctionMode):
    """Varies the random numbers that `get_inputs` starts from, so that the structure it builds on them survives."""

    def __init__(self, change: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **{key: value for key, value in (kwargs or {}).items() if key != "generator"})
        if getattr(func, "__name__", "") in _SOURCES and result.is_floating_point() and result.is_contiguous():
            self._change(result.detach())
        return result


class _PlainSources(_VariedSources):
    """Follows the random numbers for as long as nothing is built on them."""

    def __init__(self) -> None:
        super().__init__(lambda _: None)
        self._versions = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), getattr(func, "__name__", "").strip("_")
        if name in ("rand", "randn", "rand_like", "randn_like", "randint"):
            self._versions[result] = result._version
        elif name in _KEEP_PLAIN and sum(isinstance(each, Tensor) for each in args) == 1 and self.is_plain(args[0]):
            del self._versions[args[0]]  # If both were inputs, one would follow from the other.
            self._versions[result] = result._version
        return result

    def is_plain(self, value: object) -> bool:
        return isinstance(value, Tensor) and self._versions.get(value) == value._version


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
    for step in variant.steps if len(flat) else ():
        step(flat, chance, number)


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


def is_continuous(tensor: Tensor) -> bool:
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
