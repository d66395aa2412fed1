"""What several views say alike: the terms, the profile, the floor, the sizes and the memory."""

import textwrap

from kernelagent.cli.terminal.screen import Part, Screen
from kernelagent.runs import figures as words
from kernelagent.runs import wording
from kernelagent.runs.record import Steering
from kernelagent.schema.floor import share_of_floor
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.profile import Profile
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.verdict import Verdict

OPERATORS_SHOWN = 4


def terms(settings: JudgeSettings) -> str:
    return f"{settings.precision} precision, {settings.mode} mode" + f", as {settings.dtype}" * bool(settings.dtype)


def steering_facts(steering: Steering) -> dict[str, str]:
    facts = {
        "Hints": " | ".join(textwrap.shorten(hint, 100) for hint in steering.hints),
        "Templates": ", ".join(steering.templates),
    }
    return {label: value for label, value in facts.items() if value}


def profile_facts(preparation: Preparation) -> dict[str, str]:
    """By label."""
    facts, at = {}, ""
    if sizes := preparation.sizes:
        facts["Sizes"] = (
            "; ".join(words.size(listed.size) for listed in sizes) + ". Times are geometric means over these"
        )
        facts["Range"] = words.size_range(preparation) or "only these"
        at = f", at {words.size(preparation.slowest_first[0].size)}"
    if profile := preparation.profile:
        facts["Profile"] = _operators(profile) + at
        facts["Floor"] = f"{wording.milliseconds(profile.floor.ms)}, set by {words.BOUNDS[profile.floor.bound]}{at}"
    own = ["your weights"] * preparation.user_weights + ["your inputs"] * bool(preparation.user_inputs)
    return facts | ({"Checks": f"also on {' and '.join(own)}"} if own else {})


def _operators(profile: Profile) -> str:
    slowest = [f"{name} {share:.0%}" for name, share in words.operator_shares(profile).items()][:OPERATORS_SHOWN]
    calls = f"{profile.calls} operator call{'s' * (profile.calls != 1)}"
    return f"{', '.join(slowest)} of eager's {calls}".strip()


def floor_reached(preparation: Preparation, verdict: Verdict) -> list[str]:
    if (share := share_of_floor(preparation, verdict)) is None:
        return []
    return [f"It runs at {words.floor_share(share)} of the speed that the floor allows."]


def memory(verdict: Verdict) -> list[str]:
    if verdict.extra_bytes is None:
        return []
    return [f"Extra memory held between calls: {words.memory(verdict.extra_bytes)}."]


def sizes(screen: Screen, verdict: Verdict, indent: str = "") -> None:
    if not verdict.sizes:
        return
    rows: list[list[Part]] = [[f"{indent}Size", "Time", "Speed-up", ""]]
    for each in verdict.sizes:
        mark = ("SLOWER" * each.timing.is_slower, "bold red")
        rows.append(
            [indent + words.size(each.size), wording.milliseconds(each.fastest_ms), wording.speedup(each.timing), mark]
        )
    screen.table(rows)
    if slower := slowdown(verdict):
        screen.line(indent, (f"It is {slower}.", "bold red"))


def slowdown(verdict: Verdict) -> str:
    count = len(words.slower_sizes(verdict))
    return f"slower than PyTorch at {count} of {len(verdict.sizes)} sizes" if count else ""


def gist(verdict: Verdict) -> str:
    return ", ".join(filter(None, [wording.gist(verdict), slowdown(verdict)]))
