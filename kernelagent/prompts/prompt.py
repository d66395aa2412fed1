"""Writes the prompt."""

import itertools

from pydantic import BaseModel

from kernelagent.prompts.brief import Brief, Tried
from kernelagent.prompts.sections import Detail, variables_for
from kernelagent.prompts.templating import Templates
from kernelagent.schema.profile import MAX_KERNELS

_FULL = Detail(
    example=True,
    advice=True,
    partner=True,
    notes=16,
    operators=12,
    kernels=MAX_KERNELS,
    ledger=12,
    values=40,
    imported=80_000,
    code=80_000,
    feedback=6_000,
)
_MEDIUM = _FULL._replace(
    example=False, partner=False, notes=2, operators=6, kernels=6, ledger=6, values=12, imported=40_000, feedback=3_000
)
_SHORT = _MEDIUM._replace(advice=False, notes=0, operators=3, ledger=3, values=8, imported=20_000, feedback=1_500)
_NO_PARENT = _SHORT._replace(code=0)
"""It keeps the ledger, without which every request of a run would be the same."""
_LEAST = _NO_PARENT._replace(operators=0, ledger=0, values=4, imported=4_000)


class Prompt(BaseModel):
    system: str
    user: str


def prompts_for(brief: Brief) -> list[Prompt]:
    """The full prompt, then ever shorter ones for when it does not fit the model's context."""
    templates, prompts = Templates(brief.templates), list[Prompt]()
    details = (_FULL, _MEDIUM, _SHORT, _NO_PARENT, _LEAST)
    for detail in details[min(_blocked_in_a_row(brief.earlier), len(details) - 1) :]:
        system, user = templates.render(variables_for(brief, detail))
        if (prompt := Prompt(system=system, user=user)) not in prompts:
            prompts.append(prompt)
    return prompts


def _blocked_in_a_row(earlier: list[Tried]) -> int:
    """A filter does not say which part it mistook, so each further request goes without more of them."""
    return len(list(itertools.takewhile(lambda tried: tried.blocked, reversed(earlier))))
