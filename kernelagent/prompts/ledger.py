"""What was tried and what it gave, a line for each reply."""

import re

from kernelagent.prompts import wording
from kernelagent.prompts.brief import Brief, Tried
from kernelagent.schema.verdict import Verdict


def ledger_of(brief: Brief, most: int) -> list[str]:
    """The latest `most`; but the best and the parent stay, however old."""
    by_id = {tried.id: tried for tried in brief.earlier}
    origins: dict[str | None, str] = {}
    sweeps: dict[str, list[Tried]] = {}
    for tried in brief.earlier:
        if tried.tuned and tried.parent in origins:
            origins[tried.id] = origins[tried.parent]
            sweeps[origins[tried.id]].append(tried)
        else:
            origins[tried.id], sweeps[tried.id] = tried.id, []
    wanted = {origins.get(brief.best), origins.get(brief.parent.id if brief.parent else None)}
    shown = sorted(sweeps, key=lambda id: id in wanted)[::-1][:most]
    return [_line(by_id[id], variants, by_id, brief.best) for id, variants in sweeps.items() if id in shown]


def _line(tried: Tried, variants: list[Tried], by_id: dict[str, Tried], best: str | None) -> str:
    idea = re.search(r"^# Idea: *(.{1,240})", tried.code or "", re.MULTILINE)
    line = f"{tried.id}{_lineage(tried, by_id)}: {idea[1].strip() + ' -> ' if idea else ''}{_outcome(tried.verdict)}"
    if timed := [variant for variant in variants if variant.verdict.fastest_ms]:
        winner = min(timed, key=lambda variant: (variant.id != best, variant.verdict.fastest_ms))
        line += f"; tuned as {winner.id} ({(winner.tuned or '')[:80]}): {_outcome(winner.verdict)}"
    return line + (". The best so far" if best in [each.id for each in (tried, *variants)] else "")


def _lineage(tried: Tried, by_id: dict[str, Tried]) -> str:
    if tried.given:
        return " (the user's)"
    if (parent := by_id.get(tried.parent or "")) is None:
        return ""
    return f" ({'from' if parent.verdict.status == 'ok' else 'repairs'} {parent.id})"


def _outcome(verdict: Verdict) -> str:
    if verdict.status == "ok" and verdict.timing and verdict.fastest_ms:
        return (
            f"{wording.ms(verdict.fastest_ms)}, {verdict.timing.speedup:.2f}x over {verdict.timing.baseline}"
            + (f", peak {wording.amount(verdict.peak_bytes, 'B')}" if verdict.peak_bytes else "")
            + ", but no drop-in" * (verdict.drop_in is False)
        )
    return f"{verdict.status}: {' '.join(verdict.message.split())[:200]}"
