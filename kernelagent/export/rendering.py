"""Writes the text of an export. Whatever comes from a model, a task or a run goes in as a comment or a literal."""

import hashlib
import re
import textwrap
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from kernelagent.export.facts import facts_of
from kernelagent.export.header import header_lines
from kernelagent.export.inlining import Inliner
from kernelagent.runs.record import Attempt, Bench, Run
from kernelagent.sandbox.languages import languages_in
from kernelagent.schema.verdict import Verdict

_ENTRY_POINTS = {
    "facts": ["Unverified", "Layout", "Verified"],
    "patching": ["Accelerated", "make_model_new", "patch_model", "unpatch_model", "stats_of"],
}


class Checked(NamedTuple):
    """A correct attempt. Its guards rest on `here`, and on the bare candidate's `verdict` there."""

    run: Run
    attempt: Attempt
    here: Bench
    verdict: Verdict


def render_module(run: Run, attempt: Attempt, here: Bench, verdict: Verdict) -> str:
    return render([Checked(run, attempt, here, verdict)])


def render(parts: Sequence[Checked], usage: Sequence[str] = ()) -> str:
    """With `usage`, the lines that call it, the export is for a whole model and has no `ModelNew`."""
    inliner, settings = Inliner(), parts[0].run.settings
    for module, names in _ENTRY_POINTS.items():
        for name in names:
            inliner.add(f"kernelagent.export.runtime.{module}", name)
    file, kind = ("training", "TrainingExport") if settings.backward else ("serving", "Export")
    inliner.add(f"kernelagent.export.runtime.{file}", kind)
    if fuses_loss := any("\nclass OutputLayer(" in part.run.task.source for part in parts):
        inliner.add("kernelagent.export.runtime.output_layer", "output_layers")
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"comment": comment, "literal": literal, "repr": ascii, "escaped": _escaped}
    template = resources.files(__package__).joinpath("module.py.jinja").read_text(encoding="utf-8")
    cast = f", after .to(torch.{settings.dtype})" if settings.dtype else ""
    autocast = parts[0].here.preparation.autocast
    under = ["torch.no_grad()"] * (not settings.backward) + [f"autocast to {autocast}"] * bool(autocast)
    languages = [each for part in parts for each in languages_in(part.attempt.code or "", part.here.machine.kind)]
    return environment.from_string(template).render(
        parts=[_fields(part, inliner, f"_{number}" if usage else "") for number, part in enumerate(parts, 1)],
        usage="\n".join(usage).splitlines(),
        conditions=f"in {settings.mode} mode{' under ' * bool(under)}{' and '.join(under)}{cast}",
        kind=kind,
        fuses_loss=fuses_loss,
        compilers=" and ".join(sorted({language.compilers for language in languages})),
        runtime=inliner,
    )


def _fields(part: Checked, runtime: Inliner, suffix: str) -> dict[str, object]:
    run, attempt, here, verdict = part
    facts = facts_of(run, here, verdict)
    # Inductor's cache knows an operator by its name alone.
    content = repr((run.task.digest, attempt.code, facts, runtime.definitions))
    stem = re.sub(r"\W", "_", run.task.filename.removesuffix(".py"), flags=re.ASCII)[:40]
    return {
        "measurement": header_lines(run, attempt, here.preparation, verdict.lacks),
        "task": run.task,
        "candidate": attempt.code,
        "operator": f"fast_{stem}_{hashlib.sha256(content.encode()).hexdigest()[:12]}",
        "facts": facts,
        "suffix": suffix,
    }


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
