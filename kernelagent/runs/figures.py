"""How sizes, amounts, the floor and the model are put, in the report and in an export's header."""

import json
from statistics import geometric_mean

from kernelagent.runs.exchange import EndpointSettings
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.profile import Profile, Size
from kernelagent.schema.verdict import Verdict

BOUNDS = {"memory": "moving its bytes", "compute": "its matmul arithmetic", "launch": "the cost of one call"}
MODEL_SETTINGS = ["temperature", "max_tokens", "reasoning_effort", "context", "extra_body"]


def model_settings(endpoint: EndpointSettings | None) -> dict[str, str]:
    """Those that were not left to the server."""
    given = {name: value for name in MODEL_SETTINGS if (value := getattr(endpoint, name, None)) is not None}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()}


def author(endpoint: EndpointSettings | None, models: list[str]) -> str:
    """For a report, which gets passed around and so does not name the server. `models` are as the replies have them."""
    if not endpoint:
        return "files"
    name = endpoint.label if endpoint.offline else endpoint.model
    settings = ", ".join(f"{name} {value}" for name, value in model_settings(endpoint).items())
    answered = f" (answered by {', '.join(models)})" * (models not in ([], [endpoint.model]))
    return f"{name}{answered}, with {settings or 'default settings'}"


def size(keywords: Size) -> str:
    return " ".join(f"{name}={value}" for name, value in keywords.items()) or "the defaults"


def size_range(preparation: Preparation) -> str:
    parts = [
        f"{name} {span.low}"
        + f" to {span.high}" * (span.high != span.low)
        + f" in steps of {span.step}" * (span.step > 1)
        for name, span in preparation.spans.items()
    ]
    return ", ".join(parts) + f", while their product is at most {preparation.max_product}" * bool(
        preparation.max_product
    )


def slower_sizes(verdict: Verdict) -> list[Size]:
    """A mean above 1 can hide them."""
    return [each.size for each in verdict.sizes if each.timing.is_slower]


def memory(count: int) -> str:
    if count <= 0:
        return "none"
    unit = min(3, (count.bit_length() - 1) // 10)
    return f"{count / 1024**unit:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[unit]}"


def rate(per_second: float, unit: str) -> str:
    prefix, scale = next((each for each in (("T", 1e12), ("G", 1e9)) if per_second >= each[1]), ("M", 1e6))
    return f"{per_second / scale:.4g} {prefix}{unit}/s"


def share(part: float | None, whole: float = 1) -> str:
    return f"{part / whole:.0%}" if part is not None and whole > 0 else "-"


def floor_share(part: float | None) -> str:
    """No candidate runs at none of the floor's speed."""
    return "under 1%" if part is not None and part < 0.01 else share(part)


def operator_shares(profile: Profile) -> dict[str, float]:
    """Of the time that eager's operators take, by name whatever the shapes. The largest first."""
    shares: dict[str, float] = {}
    for operator in profile.operators if profile.busy_ms > 0 else []:
        shares[operator.name] = shares.get(operator.name, 0) + operator.ms / profile.busy_ms
    return dict(sorted(shares.items(), key=lambda each: -each[1]))


def floor_ms(preparation: Preparation) -> float | None:
    """With `SIZES`, the geometric mean, as the other times are."""
    floors = [profile.floor.ms for profile in preparation.profiles if profile and profile.floor.ms > 0]
    return geometric_mean(floors) if len(floors) == len(preparation.profiles) else None
