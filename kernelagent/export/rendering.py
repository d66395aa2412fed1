"""Writes the text of an export. Whatever comes from a model, a task or a run goes in as a comment or a literal."""

import textwrap
from importlib import resources

import jinja2

from kernelagent.export.digests import source_digest
from kernelagent.export.header import header_lines
from kernelagent.export.inlining import Inliner
from kernelagent.runs.record import Attempt, Bench, Run
from kernelagent.schema.preparation import Form, Formula, Value

_ENTRY_POINTS = {"facts": "Verified", "program": "Program", "drop_in": "DropIn", "patching": "patch_model"}


def render_module(run: Run, attempt: Attempt, here: Bench) -> str:
    """The export of a correct attempt. Its guards are those of `here`, where it is about to be checked."""
    assert attempt.code is not None and attempt.result is not None
    inliner = Inliner()
    for module, name in _ENTRY_POINTS.items():
        inliner.add(f"kernelagent.export.runtime.{module}", name)
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"comment": comment, "literal": literal, "repr": ascii}
    environment.filters |= {"layout": _layout, "form": _form, "digest": source_digest}
    template = resources.files(__package__).joinpath("module.py.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        measurement=header_lines(run, attempt, here.preparation),
        task=run.task,
        candidate=attempt.code,
        mode=run.settings.mode,
        dtype=run.settings.dtype,
        device=here.machine.kind,
        capabilities=sorted({machine.capability for machine in (run.machine, here.machine) if machine.capability}),
        tolerance=min(1.0, max(0.0, attempt.result.accuracy.allowed)) if attempt.result.accuracy else 0.0,
        preparation=here.preparation,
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


def _layout(value: Value) -> str:
    fields = value.model_dump(exclude={"name"}, include={"dtype", "shape", "strides", "literal"}, exclude_none=True)
    return f"Layout({', '.join(f'{name}={field!a}' for name, field in fields.items())})"


def _form(form: Form) -> str:
    if form.shape is None:
        return f"Form(value={_formula(form.value)})"
    strides = "contiguous=True" if form.contiguous else f"strides={_formulas(form.strides)}"
    return f"Form(shape={_formulas(form.shape)}, {strides})"


def _formulas(formulas: list[Formula | None] | None) -> str:
    return "None" if formulas is None else f"[{', '.join(map(_formula, formulas))}]"


def _formula(formula: Formula | None) -> str:
    if formula is None:
        return "None"
    if not (formula.keywords and formula.factor):
        return str(formula.factor + formula.offset)
    scale = "" if (formula.factor, formula.offset) == (1, 0) else f", {formula.factor}, {formula.offset}"
    return f"Formula({formula.keywords!a}{scale})"
