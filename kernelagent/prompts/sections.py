"""Writes the parts of a prompt. Their size has a bound that does not depend on the length of the run."""

import functools
from typing import NamedTuple

import jinja2

from kernelagent.prompts import wording
from kernelagent.prompts.brief import Brief, Goal, Tried
from kernelagent.prompts.diagnosis import diagnose, timeline
from kernelagent.prompts.directions import direction_for
from kernelagent.prompts.ledger import ledger_of
from kernelagent.prompts.notes import notes_for
from kernelagent.prompts.traits import traits_of
from kernelagent.sandbox.languages import languages_for
from kernelagent.sandbox.languages.language import Language
from kernelagent.schema.baselines import title

SECTIONS = ("rules", "example", "task", "device", "profile", "notes", "hints", "ledger", "parent", "request")
"""Each is a template in templates/sections, and a variable of the user's templates. Up to `hints`, they stay the same
through a run, so that a server can cache them."""


class Detail(NamedTuple):
    """How much goes into a prompt: counts of items, and from `imported` on, lengths in characters."""

    example: bool
    advice: bool
    partner: bool
    notes: int
    operators: int
    kernels: int
    ledger: int
    values: int
    imported: int
    code: int
    feedback: int


def variables_for(brief: Brief, detail: Detail) -> dict[str, str]:
    """All that a template of a whole message sees. A section is empty, or ends with a blank line."""
    # Part of a file can't be repaired or improved, so one that is too long is left out.
    parent = brief.parent if brief.parent and brief.parent.code and len(brief.parent.code) <= detail.code else None
    goal: Goal = "first" if parent is None else "improve" if _is_sound(parent) else "repair"
    facts = dict(brief) | _of_the_task(brief, detail) | _of_this_request(brief, detail, parent, goal)
    texts = {name: _templates().get_template(f"sections/{name}.md.jinja").render(facts).strip() for name in SECTIONS}
    return {name: text and f"{text}\n\n" for name, text in texts.items()} | {"kind": brief.machine.kind, "goal": goal}


def _is_sound(tried: Tried) -> bool:
    return tried.verdict.status == "ok" and tried.verdict.drop_in is not False


def _of_the_task(brief: Brief, detail: Detail) -> dict[str, object]:
    traits, preparation = traits_of(brief), brief.preparation
    language = _language(brief)
    by_time = preparation.slowest_first[::-1]
    return {
        "detail": detail,
        "traits": traits,
        "language": language,
        "notes": notes_for(traits, language)[: detail.notes],
        "imported": _imported(brief, detail.imported),
        "smallest": by_time[0] if by_time else None,
        "slowest": by_time[-1] if by_time else None,
    }


def _language(brief: Brief) -> Language:
    """Where there is a choice, new ideas take turns, and each stays in its language."""
    choices = languages_for(brief.machine.kind, brief.language)
    if brief.parent is None:
        return choices[brief.direction % len(choices)]
    return next((each for each in choices if each.is_in(brief.parent.code or "")), choices[0])


def _of_this_request(brief: Brief, detail: Detail, parent: Tried | None, goal: Goal) -> dict[str, object]:
    alike = [tried for tried in brief.earlier if tried.parent == (brief.parent.id if brief.parent else None)]
    partner = brief.partner if goal == "improve" and detail.partner else None
    # A single kernel has no part to take.
    if not (partner and partner.trace and partner.trace.launches > 1 and len(partner.code or "") <= detail.code):
        partner = None
    return {
        "parent": parent,
        "partner": partner,
        "partners_kernels": timeline(brief, partner, detail.kernels) if partner else "",
        "goal": goal,
        "direction": direction_for(goal, brief.direction, traits_of(brief)),
        "diagnosis": diagnose(brief, parent, detail.kernels) if parent and goal == "improve" else [],
        "ledger": ledger_of(brief, detail.ledger),
        "previous": alike[-1] if alike else None,
    }


def _imported(brief: Brief, room: int) -> dict[str, str | None]:
    """The code that the task uses, by name; None for what there is no room for."""
    sources = {each.name: each.source for each in brief.preparation.sources} | brief.task.helpers
    shown: dict[str, str | None] = {}
    for name, source in sources.items():
        if source.strip():
            shown[name] = source if len(source) <= room else None
            room -= len(shown[name] or "")
    return shown


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelagent.prompts"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(wording.FILTERS, baseline=title)
    return templates
