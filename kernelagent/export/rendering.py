"""Writes the text of an export. Whatever comes from a model, a task or a run goes in as a comment or a literal."""

import hashlib
import re
import textwrap
from importlib import resources

import jinja2

from kernelagent.export.facts import facts_of
from kernelagent.export.header import header_lines
from kernelagent.export.inlining import Inliner
from kernelagent.runs.record import Attempt, Bench, Run
from kernelagent.schema.verdict import Verdict

_ENTRY_POINTS = {
    "facts": ["Unverified", "Layout", "Verified"],
    "serving": ["Export"],
    "patching": ["Accelerated", "make_model_new", "patch_model", "unpatch_model", "stats_of"],
}


def render_module(run: Run, attempt: Attempt, here: Bench, verdict: Verdict) -> str:
    """The export of a correct attempt. Its guards rest on `here`, and on the bare candidate's `verdict` there."""
    inliner = Inliner()
    for module, names in _ENTRY_POINTS.items():
        for name in names:
            inliner.add(f"kernelagent.export.runtime.{module}", name)
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"comment": comment, "literal": literal, "repr": ascii}
    template = resources.files(__package__).joinpath("module.py.jinja").read_text(encoding="utf-8")
    facts = facts_of(run, here, verdict)
    # Inductor's cache knows an operator by its name alone.
    content = repr((run.task.digest, attempt.code, facts, inliner.definitions))
    stem = re.sub(r"\W", "_", run.task.filename.removesuffix(".py"), flags=re.ASCII)[:40]
    return environment.from_string(template).render(
        measurement=header_lines(run, attempt, here.preparation, verdict.lacks),
        task=run.task,
        candidate=attempt.code,
        mode=run.settings.mode,
        dtype=run.settings.dtype,
        device=here.machine.kind,
        operator=f"fast_{stem}_{hashlib.sha256(content.encode()).hexdigest()[:12]}",
        facts=facts,
        runtime=inliner,
    )


def comment(text: str) -> str:
    return textwrap.fill(_escaped(" ".join(text.split())), 120, initial_indent="# ", subsequent_indent="#   ")


def literal(text: str) -> str:
    """A string literal that reads like the text, line for line."""
    if _escaped(text) == text and text.endswith("\n"):
        for quotes in ("'''", '"""'):
            if quotes not in text:
                return f"r{quotes}{text}{quotes}"
    return "'''" + _escaped(text.replace("\\", "\\\\").replace("'", "\\'")) + "'''"


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)
