"""Writes the text of an export. Whatever comes from a model, a task or a run goes in as a comment or a literal."""

import textwrap
from importlib import resources

import jinja2

from kernelagent.runs import wording
from kernelagent.runs.export.inlining import Inliner
from kernelagent.runs.record import Attempt, Bench, Run
from kernelagent.sandbox.evaluator import Value
from kernelagent.sandbox.verdict import Verdict

_ENTRY_POINTS = {"facts": "Verified", "program": "Program", "drop_in": "DropIn"}


def render_module(run: Run, attempt: Attempt, here: Bench) -> str:
    """The export of a correct attempt. Its guards are those of `here`, where it is about to be checked."""
    assert attempt.code is not None and attempt.result is not None
    inliner = Inliner()
    for module, name in _ENTRY_POINTS.items():
        inliner.add(f"kernelagent.runs.export.runtime.{module}", name)
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"comment": comment, "literal": literal, "repr": ascii, "layout": _layout}
    template = resources.files(__package__).joinpath("module.py.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        measurement=_measurement(run, attempt, attempt.result) + cautions(run, attempt.result),
        task=run.task,
        candidate=attempt.code,
        mode=run.settings.mode,
        device=here.machine.kind,
        capabilities=sorted({machine.capability for machine in (run.machine, here.machine) if machine.capability}),
        tolerance=min(1.0, max(0.0, attempt.result.accuracy.allowed)) if attempt.result.accuracy else 0.0,
        preparation=here.preparation,
        runtime=inliner,
    )


def cautions(run: Run, verdict: Verdict) -> list[str]:
    """What the user of an export should know before relying on it."""
    found = []
    if verdict.timing and verdict.timing.low <= 1:
        found.append(f"It is no faster than PyTorch: {wording.speedup(verdict.timing)}.")
    if run.settings.precision == "reduced" and run.machine.kind == "cuda":
        found.append("It was timed with torch.backends.cuda.matmul.allow_tf32 = True, which is yours to set.")
    if run.settings.mode == "train":
        found.append("Only its output was verified: do not rely on it to update running statistics.")
    return found


def _measurement(run: Run, attempt: Attempt, verdict: Verdict) -> list[str]:
    machine, settings = run.machine, run.settings
    cuda = f", CUDA {machine.cuda}" if machine.kind == "cuda" else ""
    lines = [
        f"Task: {run.task.filename}, attempt {attempt.id} of the run begun on {run.header.created:%Y-%m-%d}.",
        f"Measured on: {machine.name}, torch {machine.torch}{cuda}, Python {machine.python}; {settings.mode} mode.",
        f"Time: {wording.gist(verdict)}.",
    ]
    if accuracy := verdict.accuracy:
        truth = "the reference in float64" if accuracy.truth == "float64" else "the reference's own output"
        lines.append(
            f"Accuracy: relative L2 error {accuracy.error:.1e} against {truth}, "
            f"where {settings.precision} precision allows {accuracy.allowed:.1e}."
        )
    return lines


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
