"""Reads the files of earlier formats as the present one has them. Nothing on the disk is changed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kernelagent.runs.ranking import wins
from kernelagent.runs.record import Run
from kernelagent.schema.profile import Profile
from kernelagent.schema.verdict import Match, Ratio


class Migration(NamedTuple):
    """From one format to the next."""

    of_object: Callable[[dict[str, Any]], None]
    """Changes any object of any JSON file, in place."""
    of_run: Callable[[Run], None]
    """Changes the run once it is read."""


def _objects_of_format_1(fields: dict[str, Any]) -> None:
    if "precision" in fields:  # It allowed packed weights.
        fields.setdefault("frozen_weights", True)
    if (profile := fields.get("profile")) and _has_negative_rates(profile):
        fields["profile"] = None
    names = {"eager_ms": "eager", "compile_ms": "compile", "tf32_ms": "eager+tf32"}
    if "eager_ms" in fields:
        fields.setdefault("baselines_ms", {name: fields[key] for key, name in names.items() if fields.get(key)})


def _has_negative_rates(profile: Any) -> bool:
    """Those that were taken on a busy device could be, and no floor or share follows from them."""
    rates = Profile.model_validate(profile).rates
    return min([rates.bytes_per_second, *rates.flops.values()]) <= 0


def _matches_from_speedups(run: Run) -> None:
    """Format 1 ranked by the speed-ups over the baselines, and its runs keep the winners that they reported."""
    leader: tuple[str, Ratio] | None = None
    for attempt in run.attempts:
        if attempt.verdict and attempt.is_correct and attempt.result and (mine := attempt.result.timing):
            if leader:
                id, its = leader
                speedup, low, high = mine.speedup / its.speedup, mine.low / its.high, mine.high / its.low
                attempt.verdict.matches = [Match(against=id, speedup=speedup, low=low, high=high)]
            if not leader or wins(attempt.verdict.matches[0]):
                leader = attempt.id, mine


MIGRATIONS = {1: Migration(_objects_of_format_1, _matches_from_speedups)}
"""By the format that each begins with."""


def since(format: int) -> list[Migration]:
    return [migration for number, migration in MIGRATIONS.items() if number >= format]
