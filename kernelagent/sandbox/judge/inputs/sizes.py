"""At which sizes must a candidate be right? Those in the task's `SIZES`, and the range that they span."""

import inspect
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.preparation import Span
from kernelagent.schema.profile import Size

MOST_LISTED = 16
_MOST_CORNERS = 8
_TILES = [1 << bits for bits in range(9)]
_EXAMPLE = 'SIZES = [{"batch": 1, "seq": 128}, {"batch": 8, "seq": 2048}]'


def listed_sizes(task: object) -> list[Size]:
    """The task's `SIZES`, with defaults filled in. Empty if it has none."""
    entries = getattr(task, "SIZES", None)
    if entries is None:
        return []
    parameters = inspect.signature(vars(task)["get_inputs"]).parameters
    are_dicts = [isinstance(entry, dict) for entry in entries] if isinstance(entries, list | tuple) else []
    if not parameters and not any(are_dicts):
        return []  # A constant of the task's own, such as the widths of its layers.
    if not are_dicts or not all(are_dicts):
        raise Unfit(f"SIZES must be a list of dicts of get_inputs's keyword arguments, such as {_EXAMPLE}.")
    if len(entries) > MOST_LISTED:
        raise Unfit(f"SIZES has {len(entries)} entries, and each is timed. Keep the {MOST_LISTED} that matter most.")
    keywords = list(dict.fromkeys(keyword for entry in entries for keyword in entry))
    _require_accepted(keywords, list(parameters.values()))
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    sizes = [_filled(number, defaults | entry, keywords) for number, entry in enumerate(entries)]
    if twice := [size for size in sizes if sizes.count(size) > 1]:
        raise Unfit(f"SIZES lists {named(twice[0])} more than once. A keyword that is left out takes its default.")
    return sizes


def _require_accepted(keywords: list[str], parameters: list[inspect.Parameter]) -> None:
    if not keywords:
        raise Unfit(f"SIZES names no keyword of get_inputs. Write it as {_EXAMPLE}.")
    takes = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for keyword in keywords:
        if not isinstance(keyword, str) or not (takes_any or keyword in takes):
            raise Unfit(
                f"SIZES names {keyword!r}, which is no keyword argument of get_inputs({', '.join(takes)}). "
                "Add it there, with a default."
            )


def _filled(number: int, values: dict[str, object], keywords: list[str]) -> Size:
    size = {}
    for keyword in keywords:
        if keyword not in values:
            raise Unfit(f"SIZES[{number}] leaves out {keyword}, for which get_inputs has no default.")
        if type(value := values[keyword]) is not int or value < 1:
            raise Unfit(f"In SIZES[{number}], {keyword} is {value!r:.80}. Sizes must be positive integers.")
        size[keyword] = value
    return size


def named(size: Size) -> str:
    return ", ".join(f"{keyword}={value}" for keyword, value in size.items())


def product(size: Size) -> int:
    return math.prod(size.values())


@dataclass
class Range:
    """What a candidate must serve. The prompt and the export read the same from `Preparation`."""

    listed: list[Size]
    max_product: int | None = None
    spans: dict[str, Span] = field(init=False)

    def __post_init__(self) -> None:
        values = {keyword: [size[keyword] for size in self.listed] for keyword in self.listed[0]}
        self.spans = {keyword: Span(low=min(each), high=max(each)) for keyword, each in values.items()}

    def __contains__(self, size: Size) -> bool:
        within = all(self._nearest(keyword, value) == value for keyword, value in size.items())
        return within and product(size) <= (self.max_product or math.inf)

    def corners(self, chance: random.Random) -> list[Size]:
        """From each to the next only one keyword changes, which shows up a cache that is keyed on the others."""
        varying = self._varying
        count = 1 << len(varying)
        numbers = range(count) if count <= _MOST_CORNERS else sorted(chance.sample(range(count), _MOST_CORNERS))
        lowest = {keyword: span.low for keyword, span in self.spans.items()}
        found = [lowest]
        for bits in [*(number ^ number >> 1 for number in numbers), count - 1]:
            raised = [keyword for place, keyword in enumerate(varying) if bits >> place & 1]
            corner = lowest | {keyword: self.spans[keyword].high for keyword in raised}
            found += [self._shrunk(corner, raised), self._shrunk(corner, raised[::-1])]
        return distinct(found)

    def draws(self, chance: random.Random) -> list[Size]:
        """Awkward sizes, small and large in turn, and then two shapes with as many elements."""
        found = [size for size in [*self._ragged(), *self._aligned()] if size in self] + self._random(chance)
        found = sorted(distinct([size for size in found if size not in self.listed]), key=product)
        zigzag = itertools.chain.from_iterable(zip(found, reversed(found), strict=True))
        return distinct(list(zigzag)) + self._twins(chance)

    @property
    def _varying(self) -> list[str]:
        return [keyword for keyword, span in self.spans.items() if span.low < span.high]

    def _ragged(self) -> Iterator[Size]:
        """For a dropped tail, whichever of a candidate's kernels drops it, and along whichever keyword."""
        for size, sign in itertools.product(self.listed, (-1, 1)):
            yield {keyword: self._odd_near(keyword, value, sign) for keyword, value in size.items()}
        largest = max(self.listed, key=product)
        for keyword in self._varying:
            yield largest | {keyword: self._odd_near(keyword, largest[keyword], -1)}
        # The longest tail, where it is the largest share of the whole.
        yield {
            keyword: self._odd_near(keyword, self._nearest(keyword, (span.low // span.step | 63) * span.step), -1)
            for keyword, span in self.spans.items()
        }

    def _aligned(self) -> Iterator[Size]:
        """Multiples of each power of two but not of the next, for a fast path that needs more than its guard asks."""
        odd = {keyword: self._odd_near(keyword, span.low, 1) for keyword, span in self.spans.items()}
        for tile in _TILES:
            multiples = {keyword: value for keyword in self._varying if (value := self._odd_multiple(keyword, tile))}
            yield odd | multiples
            yield from (odd | {keyword: value} for keyword, value in multiples.items())

    def _odd_multiple(self, keyword: str, tile: int) -> int | None:
        """The smallest, and if possible no power of two."""
        span = self.spans[keyword]
        unit = math.lcm(tile, span.step)
        values = (unit * max(least, -(-span.low // unit) | 1) for least in (3, 1))
        return next((value for value in values if value <= span.high), None)

    def _odd_near(self, keyword: str, value: int, sign: int) -> int:
        """An odd number of steps; on the side of `sign`, if the span has room there."""
        span = self.spans[keyword]
        near = (value, value + sign * span.step, value - sign * span.step)
        return next((each for each in near if each // span.step % 2 and span.low <= each <= span.high), value)

    def _random(self, chance: random.Random) -> list[Size]:
        kinds = [self._odd, self._beside_power, self._small_odd, self._round, self._power]
        rows = [[kind] * len(self.spans) for kind in kinds]
        rows += [chance.choices(kinds, k=len(self.spans)) for _ in range(2)]
        found = []
        for row in rows:
            size = {name: self._nearest(name, kind(name, chance)) for name, kind in zip(self.spans, row, strict=True)}
            found.append(self._shrunk(size, chance.sample(list(size), len(size))))
        return found

    def _twins(self, chance: random.Random) -> list[Size]:
        doubling = [keyword for keyword, span in self.spans.items() if 2 * span.low <= span.high]
        if len(doubling) < 2:
            return []
        size = {keyword: span.low for keyword, span in self.spans.items()}
        pair = chance.sample(doubling, 2)
        size |= {keyword: self._nearest(keyword, self._small_odd(keyword, chance) // 2) for keyword in pair}
        return [twin for keyword in pair if (twin := size | {keyword: 2 * size[keyword]}) in self]

    def _odd(self, keyword: str, chance: random.Random) -> int:
        return chance.randint(self.spans[keyword].low, max(self.spans[keyword].high - 1, self.spans[keyword].low)) | 1

    def _small_odd(self, keyword: str, chance: random.Random) -> int:
        span = self.spans[keyword]
        return int(span.low * (span.high / span.low) ** chance.random()) | 1

    def _beside_power(self, keyword: str, chance: random.Random) -> int:
        span = self.spans[keyword]
        beside = [(1 << bits) + sign * span.step for bits in range(span.high.bit_length() + 1) for sign in (1, -1)]
        return chance.choice([value for value in beside if span.low < value < span.high] or [span.low])

    def _power(self, keyword: str, chance: random.Random) -> int:
        """Some references take nothing else."""
        span, listed = self.spans[keyword], [size[keyword] for size in self.listed]
        powers = [1 << bits for bits in range(span.low.bit_length(), span.high.bit_length())]
        return chance.choice([power for power in powers if power not in listed] or listed)

    def _round(self, keyword: str, chance: random.Random) -> int:
        """For the fast path that a kernel keeps for multiples of its tile."""
        value = self._odd(keyword, chance)
        return value - value % min(64, 1 << max(0, value.bit_length() - 2))

    def _nearest(self, keyword: str, value: int) -> int:
        """In the span, rounding down."""
        span = self.spans[keyword]
        value = min(max(value, span.low), span.high)
        return value - (value - span.low) % span.step

    def _shrunk(self, size: Size, order: list[str]) -> Size:
        """Keywords give way in this order until the product is within bounds."""
        for keyword in order:
            if self.max_product and product(size) > self.max_product:
                size = size | {keyword: self._nearest(keyword, self.max_product * size[keyword] // product(size))}
        return size


def distinct(sizes: list[Size]) -> list[Size]:
    return [size for place, size in enumerate(sizes) if size not in sizes[:place]]
