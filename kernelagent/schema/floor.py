"""How near a candidate has come to what the device allows."""

from statistics import geometric_mean

from kernelagent.schema.preparation import Preparation
from kernelagent.schema.verdict import Verdict


def share_of_floor(preparation: Preparation, verdict: Verdict) -> float | None:
    """The floor over the candidate's time, 1 at best; with several sizes, the geometric mean."""
    pairs = list(zip(preparation.profiles, (timed.fastest_ms for timed in verdict.by_size), strict=False))
    shares = [profile.floor.share(ms) for profile, ms in pairs if profile]
    return geometric_mean(shares) if shares and len(shares) == len(pairs) else None
