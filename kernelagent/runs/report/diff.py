"""A unified diff in about linear time. difflib's own takes minutes on long files, so it gets only short stretches."""

import bisect
import difflib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

_STRETCH = 100
"""The most lines of either side that difflib is given at once."""


def unified_diff(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Without the two lines that name the files."""
    lines = []
    for hunk in _Matcher(None, old, new).get_grouped_opcodes():
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
        lines.append(f"@@ -{_span(old_start, old_end)} +{_span(new_start, new_end)} @@")
        for tag, i, i_end, j, j_end in hunk:
            lines += [f"{' ' if tag == 'equal' else '-'}{line}" for line in old[i:i_end]]
            lines += [f"+{line}" for line in new[j:j_end] if tag != "equal"]
    return lines


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


class _Matcher(difflib.SequenceMatcher[str]):
    a: Sequence[str]
    b: Sequence[str]

    def get_matching_blocks(self) -> list[difflib.Match]:
        blocks: list[difflib.Match] = []
        for i, j in _equal_lines(self.a, self.b):
            if blocks and (last := blocks[-1]).a + last.size == i and last.b + last.size == j:
                blocks[-1] = last._replace(size=last.size + 1)
            else:
                blocks.append(difflib.Match(i, j, 1))
        return [*blocks, difflib.Match(len(self.a), len(self.b), 0)]


def _equal_lines(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Patience diff: the lines that each side has once are paired first, and then those between them."""
    for (i, j), (i_end, j_end) in itertools.pairwise([(-1, -1), *_unique_lines(old, new), (len(old), len(new))]):
        yield from ((i + 1 + x, j + 1 + y) for x, y in _between(old[i + 1 : i_end], new[j + 1 : j_end]))
        if i_end < len(old):
            yield i_end, j_end


def _unique_lines(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """As many of them as stand in the same order on both sides."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_old[line] == in_new[line] == 1}
    ends: list[tuple[int, int]] = []  # For each length, the chain of that length that ends earliest in `new`.
    previous = {}
    for pair in ((i, places[line]) for i, line in enumerate(old) if line in places):
        length = bisect.bisect(ends, pair[1], key=lambda end: end[1])
        previous[pair] = ends[length - 1] if length else None
        ends[length : length + 1] = [pair]
    chain, link = [], ends[-1] if ends else None
    while link:
        chain.append(link)
        link = previous[link]
    return chain[::-1]


def _between(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    for start in range(0, min(len(old), len(new)), _STRETCH):
        matcher = difflib.SequenceMatcher(None, old[start : start + _STRETCH], new[start : start + _STRETCH])
        for i, j, size in matcher.get_matching_blocks():
            yield from ((start + i + step, start + j + step) for step in range(size))
