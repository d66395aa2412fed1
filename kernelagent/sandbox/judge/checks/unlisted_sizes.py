"""Is the candidate right between the listed sizes? The same instance is called at the corners, and on unseen sizes."""

import random

from kernelagent.sandbox.judge.checks.checks import Checks
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.schema.profile import Size

_FEWEST = 8
"""If the reference fails at so many sizes that fewer are left, those that qualification vetted make up for them."""


def check(checks: Checks) -> list[Size]:
    """Raises `Stop` at the first size at which it is wrong. Returns the unlisted sizes that were checked."""
    if (unlisted := checks.qualified.unlisted) is None:
        return []
    chance = random.Random(derive(checks.seed, "sizes"))
    corners = [] if unlisted.cautious else unlisted.range.corners(chance)
    draws = [] if unlisted.cautious else unlisted.range.draws(chance)
    # Corners are large, and have no tail that a draw lacks.
    checked = [
        size
        for size in corners + draws
        if size not in unlisted.failing and checks.check_size(size, outliers=size in draws)
    ]
    for size in chance.sample(unlisted.vetted, len(unlisted.vetted)):
        if size not in checked and (unlisted.cautious or len(checked) < _FEWEST) and checks.check_size(size):
            checked.append(size)
    return [size for size in checked if size not in unlisted.range.listed]
