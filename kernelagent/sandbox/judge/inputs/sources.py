"""How are the random numbers changed that `get_inputs` starts from? In place, so that its structure survives."""

from collections.abc import Callable
from random import Random

import torch
from torch import Tensor

from kernelagent.sandbox.judge.comparison import chunks
from kernelagent.sandbox.judge.inputs.edits import random_bytes

Transform = Callable[[Tensor, Random, int], None]
"""Takes a flat tensor that is not empty, and its number among the task's."""


def random_signs(flat: Tensor, chance: Random, _: int) -> None:
    for part in chunks(flat):
        part.mul_(random_bytes(part, chance).bitwise_and_(2).sub_(1))


def make_negative(flat: Tensor, _chance: Random, _number: int) -> None:
    flat.abs_().neg_()


def ramp(flat: Tensor, _chance: Random, _number: int) -> None:
    start = 0
    for part in chunks(flat):
        low, high = (0.2 + 2.8 * at / len(flat) for at in (start, start + len(part)))
        part.mul_(torch.linspace(low, high, len(part), device=part.device))
        start += len(part)
    # The last of the outliers is the highest value, so here it is the lowest: a minimum cannot drop it either.
    flat[-1] = flat[-1].sign().abs() * -1.25 * flat[-(1 << 24) :].abs().max()


def add_outliers(flat: Tensor, chance: Random, number: int) -> None:
    """Two lie at the end, which is in the tail of every axis, so that a maximum or a sum that drops a tail misses them.

    They move up with the tensor's `number`, since those of two tensors would cancel or overflow if they met.
    """
    end = max(0, len(flat) - 2 * number - 2)
    places = [end + 1, end, *chance.sample(range(end), min(14, end))][: len(flat) // 4]
    for turn, place in enumerate(places):
        size = chance.uniform(*{0: (28, 32), 1: (8, 16)}.get(turn, (8, 28)))
        flat[place] = flat[place].sign().abs() * (-1) ** turn * size
