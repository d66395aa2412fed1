"""Is the candidate right between the listed sizes? The same instance is called at the corners, and on unseen sizes."""

import itertools
import math
import random
import time
from collections.abc import Iterator

from kernelagent.sandbox.judge.checks.checks import Checks
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.schema.profile import Size

_DENSE_SECONDS = 60
_FEWEST = 8
"""If the reference fails at so many sizes that fewer are left, those that qualification vetted make up for them."""


def check(checks: Checks) -> list[Size]:
    """Raises `Stop` at the first size at which it is wrong. Returns the unlisted sizes that were checked."""
    if (unlisted := checks.examiner.qualified.unlisted) is None:
        return []
    chance = random.Random(derive(checks.examiner.seed, "sizes"))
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


def check_densely(checks: Checks) -> list[str]:
    """Each value of each keyword, with the others at their lowest. Returns a note for each that time cut short."""
    if (unlisted := checks.examiner.qualified.unlisted) is None:
        return []
    if unlisted.cautious:
        return ["Not tried at every size, since some size takes the reference's process down."]
    spans = {keyword: range(span.low, span.high + 1, span.step) for keyword, span in unlisted.range.spans.items()}
    lowest, end, notes = (
        {keyword: values[0] for keyword, values in spans.items()},
        time.monotonic() + _DENSE_SECONDS,
        [],
    )
    for done, keyword in enumerate(sorted(spans, key=lambda keyword: len(spans[keyword]))):
        deadline = time.monotonic() + (end - time.monotonic()) / (len(spans) - done)
        for tried, value in enumerate(_ever_denser(spans[keyword])):
            if time.monotonic() > deadline:
                notes.append(
                    f"Of the {len(spans[keyword]):,} values of {keyword}, {tried:,} were tried, evenly spread."
                )
                break
            if (size := lowest | {keyword: value}) in unlisted.range and size not in unlisted.failing:
                checks.check_size(size, outliers=False)
    return notes


def _ever_denser(values: range) -> Iterator[int]:
    """Each once, in steps of the golden section, so that any start of them is spread evenly."""
    step = next(step for step in itertools.count(round(0.618 * len(values))) if math.gcd(step, len(values)) == 1)
    return (values[number * step % len(values)] for number in range(len(values)))
