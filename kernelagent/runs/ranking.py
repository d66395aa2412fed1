"""Which candidate leads? Baselines drift, so they have no say: a challenger has to beat the leader in a match."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelagent.schema.verdict import Ratio, Verdict

LEAST_GAIN = 1.01
"""An interval knows only the noise within one pair of processes, so a winner has to be this much faster as well."""
LESS_MEMORY = 0.95
"""At equal speed, a challenger wins with at most this share of the leader's peak memory."""
HOPELESS = 0.5
"""A host's load moves a time by less. A challenger with a smaller share of the leader's speed needs no match."""


class Entry(NamedTuple):
    """A correct candidate."""

    id: str
    verdict: Verdict
    """The one that counts."""
    matches: dict[str, Ratio]
    """By its opponents' ids."""


def estimate(verdict: Verdict, rival: Verdict) -> Ratio:
    """In place of a match: the ratio of the two own times, each taken to be as uncertain as its speed-up."""
    mine, theirs = verdict.timing, rival.timing
    assert mine and theirs and verdict.fastest_ms and rival.fastest_ms
    speedup = rival.fastest_ms / verdict.fastest_ms
    scale = speedup * theirs.speedup / mine.speedup
    return Ratio(speedup=speedup, low=scale * mine.low / theirs.high, high=scale * mine.high / theirs.low)


def wins(ratio: Ratio) -> bool:
    return ratio.low > 1 and ratio.speedup >= LEAST_GAIN


def _takes_the_lead(challenger: Entry, leader: Entry, ratio: Ratio) -> bool:
    mine, theirs = challenger.verdict.peak_bytes, leader.verdict.peak_bytes
    if mine is not None and theirs and mine <= LESS_MEMORY * theirs:
        return ratio.high >= 1 or ratio.speedup > 1 / LEAST_GAIN
    return wins(ratio)


def leader(entries: Sequence[Entry]) -> Entry | None:
    """Each in turn challenges the leader of those before it."""
    found = entries[0] if entries else None
    for challenger, held, ratio, _ in _challenges(entries):
        found = challenger if _takes_the_lead(challenger, held, ratio) else found
    return found


def match_due(entries: Sequence[Entry]) -> tuple[str, str] | None:
    """The ids of the first challenger and leader whose order rests on an estimate that could be wrong."""
    due = (each for each in _challenges(entries) if not each.is_measured and each.ratio.speedup > HOPELESS)
    return next(((each.challenger.id, each.leader.id) for each in due), None)


class _Challenge(NamedTuple):
    challenger: Entry
    leader: Entry
    ratio: Ratio
    is_measured: bool


def _challenges(entries: Sequence[Entry]) -> Iterator[_Challenge]:
    leaders = list(entries[:1])
    for challenger in entries[1:]:
        # One that did not beat an earlier leader would not beat this one.
        met = ((each, ratio) for each in leaders if (ratio := challenger.matches.get(each.id)))
        lost = (ratio for each, ratio in met if not _takes_the_lead(challenger, each, ratio))
        match = challenger.matches.get(leaders[-1].id) or next(lost, None)
        ratio = match or estimate(challenger.verdict, leaders[-1].verdict)
        yield _Challenge(challenger, leaders[-1], ratio, match is not None)
        if _takes_the_lead(challenger, leaders[-1], ratio):
            leaders.append(challenger)
