"""How is a drawn tensor made into one of another kind? In place, on its device, whatever its strides.

Nothing says along which axis the reference's rows run, so an edit that concerns rows makes some along every axis.
"""

import math
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import footprint

Change = Callable[[Tensor, Random], None]

_SAMPLE = 1 << 16
_HIGHEST_MASK = -1000


class Edit(NamedTuple):
    target: int | None
    """The input tensor's number. None for the random numbers that `get_inputs` starts from, so its structure stays."""
    change: Change

    def apply(self, tensor: Tensor, chance: Random) -> None:
        if tensor.numel():
            once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
            self.change(tensor[once] if once else tensor[None], chance)


def shift(tensor: Tensor, chance: Random, *, sign: int) -> None:
    spread = _spread(tensor)
    tensor.add_(sign * chance.uniform(100, 110) * spread.deviation - spread.mean)


def fill(tensor: Tensor, _: Random, *, value: float) -> None:
    tensor.fill_(value)


def fill_rows(tensor: Tensor, chance: Random, *, value: float) -> None:
    for slab in _slabs(tensor, chance):
        slab.fill_(value)


def equalise(tensor: Tensor, chance: Random) -> None:
    """To a few multiples of a power of two, whose sums are exact. Some rows hold only one of them."""
    mean, deviation, least, most = _spread(tensor)
    if deviation > 0:
        step = 2.0 ** math.floor(math.log2(deviation / 2))
        low, high = math.ceil(max(mean - deviation, least) / step), math.floor(min(mean + deviation, most) / step)
        tensor.clamp_(low * step, high * step).div_(step).round_().mul_(step)
        fill_rows(tensor, chance, value=high * step)


def redraw(tensor: Tensor, chance: Random, *, signed: bool) -> None:
    """Independent values of the same size. Without signs they stay under the largest, as probabilities must."""
    spread, generator = _spread(tensor), _generator(tensor, chance)
    if signed:
        tensor.normal_(0, math.hypot(spread.mean, spread.deviation) or 1, generator=generator)
    else:
        most = max(spread.most, -spread.least) or 1
        tensor.uniform_(0.02 * most, 0.98 * most, generator=generator)


def replace_few_values(tensor: Tensor, chance: Random, *, signed: bool) -> None:
    """What an additive mask hides stays hidden. The values may divide, so they and their sums stay clear of zero."""
    hidden, generator = tensor <= _HIGHEST_MASK, _generator(tensor, chance)
    size = float(tensor.masked_fill(hidden, 0).abs().nan_to_num(posinf=0).max()) or 1
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    values.uniform_(0.25 * size, 0.9 * size, generator=generator)
    if signed:
        negative = random_bytes(tensor, chance) >= 77  # A fifth.
        negative.view(-1)[0] = True  # Or a single number's sign would be tried only by chance.
        values = torch.where(negative, -values, values)
    tensor.copy_(torch.where(hidden, tensor, values))


def mask(tensor: Tensor, chance: Random, *, value: float, axis: int | None, rest: float | None = None) -> None:
    """Writes `value` here and there, and over the start of half the rows along `axis`; `rest` everywhere else.

    A row of masked values alone often has no answer, so some places are spared: the end of the axis, or with no axis
    the start of the last one, which is all that a causal row may see; and the diagonal, for the same reason.
    """
    generator, masked = _generator(tensor, chance), random_bytes(tensor, chance) >= 64
    if axis is None:
        masked[..., 0] = False
    else:
        rows = masked.movedim(axis, -1)
        length, options = rows.shape[-1], {"dtype": torch.int32, "device": tensor.device}
        leads = torch.empty(*rows.shape[:-1], 1, **options).random_(-length, length, generator=generator)  # type: ignore[call-overload]
        leads.view(-1)[0] = length // 2
        rows |= torch.arange(length, **options) < leads  # type: ignore[call-overload]
        rows[..., -1] = False
    if tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2]:
        masked.diagonal(0, -2, -1).fill_(False)
    if rest is not None:
        tensor.fill_(rest)
    tensor.masked_fill_(masked, value)


def fill_start(tensor: Tensor, _: Random, *, value: float, axis: int, count: int) -> None:
    tensor.narrow(axis, 0, min(count, tensor.shape[axis])).fill_(value)


def lift(tensor: Tensor, _: Random, *, count: int) -> None:
    """Labels then name none of the first `count` classes."""
    tensor.masked_fill_((tensor >= 0) & (tensor < count), count)


def redraw_integers(tensor: Tensor, chance: Random) -> None:
    low, high = map(int, tensor.aminmax())
    tensor.random_(min(low, 1), min(high + 1, torch.iinfo(torch.int64).max), generator=_generator(tensor, chance))


def shuffle(tensor: Tensor, chance: Random) -> None:
    """Along the last axis. It keeps indices distinct."""
    order = torch.randperm(tensor.shape[-1], device=tensor.device, generator=_generator(tensor, chance))
    tensor.copy_(tensor[..., order])


def leave_out(tensor: Tensor, _: Random) -> None:
    """Every third value and the highest no longer occur, so some segments or classes are empty."""
    low, high = map(int, tensor.aminmax())
    gone = ((tensor.long() - low) % 3 == 0) | (tensor == high)
    tensor.masked_fill_(gone, int(tensor.masked_fill(gone, high).min()))


def repeat(tensor: Tensor, chance: Random) -> None:
    """Two values come many times, and others twice in a row."""
    scatter(tensor, chance, values=[int(tensor[_place(tensor, chance.randrange(tensor.numel()))]) for _ in range(2)])
    repeat_neighbours(tensor, chance)


def repeat_neighbours(tensor: Tensor, _: Random) -> None:
    """It keeps offsets in order, and the first of them where it is."""
    rows = tensor.movedim(max((axis for axis, n in enumerate(tensor.shape) if n > 1), default=0), -1)
    seconds = rows[..., 1::4]
    seconds.copy_(rows[..., 0::4][..., : seconds.shape[-1]].clone())


def scatter(tensor: Tensor, chance: Random, *, values: list[int]) -> None:
    """The values take up half of the places, each at least one, and the last of them whole rows."""
    lots = torch.empty(tensor.shape, dtype=torch.uint8, device=tensor.device)
    lots.random_(2 * len(values), generator=_generator(tensor, chance))
    for number, value in enumerate(values):
        tensor.masked_fill_(lots == number, value)
    if tensor.dim() > 1 and len(tensor) > 2:
        tensor[len(tensor) // 2] = values[-1]
    for value, place in _placed(values, tensor, chance):
        tensor[place] = value


def insert(tensor: Tensor, chance: Random, *, values: list[int], length: int) -> None:
    """Each value once, or in place of the index that means the same on an axis of this length. None then repeats."""
    for value, place in _placed(values, tensor, chance):
        if (same := tensor.long() % length == value % length).any():
            tensor.masked_fill_(same, value)
        else:
            tensor[place] = value


def random_bytes(like: Tensor, chance: Random) -> Tensor:
    """An int8 for each element. They are drawn eight at a time, since a CPU draws slowly."""
    words = torch.empty(like.numel() // 8 + 1, dtype=torch.int64, device=like.device)
    words.random_(-(1 << 63), None, generator=_generator(like, chance))
    return words.view(torch.int8)[: like.numel()].view(like.shape)


class _Spread(NamedTuple):
    mean: float = 0
    deviation: float = 0
    least: float = 0
    most: float = 0


def _spread(tensor: Tensor) -> _Spread:
    """Of a sample, less any masks such as -1e9."""
    flat = footprint(tensor)
    sample = flat[:: len(flat) // _SAMPLE | 1].double().cpu()
    sample = sample[sample.abs() < 1e9]
    if not len(sample):
        return _Spread()
    return _Spread(float(sample.mean()), float(sample.std(correction=0)), float(sample.min()), float(sample.max()))


def _slabs(tensor: Tensor, chance: Random) -> Iterator[Tensor]:
    """Across each axis, one that is the same in every tensor of this shape, and one of its own."""
    for axis, length in enumerate(tensor.shape):
        thickness = max(1, length // 16)
        if length > 1:
            yield tensor.narrow(axis, length // 3, thickness)
        if length >= 8:
            yield tensor.narrow(axis, chance.randrange(length - thickness + 1), thickness)


def _placed(values: list[int], tensor: Tensor, chance: Random) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each with a place of its own, while there are any."""
    numbers = chance.sample(range(tensor.numel()), min(len(values), tensor.numel()))
    return zip(values, (_place(tensor, number) for number in numbers), strict=False)


def _place(tensor: Tensor, number: int) -> tuple[int, ...]:
    return tuple(number // math.prod(tensor.shape[axis + 1 :]) % length for axis, length in enumerate(tensor.shape))


def _generator(tensor: Tensor, chance: Random) -> torch.Generator:
    """One of its own, so that the task's later draws stay what they were."""
    return torch.Generator(tensor.device).manual_seed(chance.getrandbits(63))
