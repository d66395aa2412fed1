"""What the top of an export tells its user."""

import ast
import contextlib
import sys

from kernelagent.runs import figures, wording
from kernelagent.runs.record import Attempt, Run
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Property, Verdict

_WITHOUT: dict[Property, str] = {
    "stream": "It works only on the default stream: on any other, and in a CUDA graph, the reference runs.",
    "capture": "It can't be captured in a CUDA graph: there the reference runs.",
    "instances": "Its instances disturb each other: the first one is served, and the reference runs for any other.",
    "weights": "It keeps packed weights: the reference runs unless you patch with frozen=True, or set ModelNew.frozen.",
    "nan": "It can hide a NaN: each call looks for one in its inputs, and in a CUDA graph the reference runs.",
    "function": "It is not one autograd Function: in a compiled model the reference runs.",
}


def header_lines(run: Run, attempt: Attempt, preparation: Preparation, lacks: list[Property]) -> list[str]:
    """The range is that of `preparation`, as the guards are."""
    verdict, machine, settings = attempt.result, run.machine, run.settings
    assert verdict is not None and attempt.code is not None
    cuda = f", CUDA {machine.cuda}" if machine.kind == "cuda" else ""
    terms = f"{settings.mode} mode" + (f", cast to {settings.dtype}" if settings.dtype else "")
    terms += ", with its backward pass" if settings.backward else ""
    terms += f", under autocast to {preparation.autocast}" if preparation.autocast else ""
    lines = [
        f"Task: {run.task.filename}, attempt {attempt.id} of the run begun on {run.header.created:%Y-%m-%d}.",
        f"Measured on: {machine.name}, torch {machine.torch}{cuda}, Python {machine.python}; {terms}.",
        *([f"Serves: {figures.size_range(preparation)}."] if preparation.spans else []),
        f"Time{', as geometric means over the sizes' if verdict.sizes else ''}: {wording.gist(verdict)}.",
        *(
            f"At {figures.size(each.size)}: {wording.milliseconds(each.fastest_ms)}, {wording.speedup(each.timing)}."
            for each in verdict.sizes
        ),
    ]
    if accuracy := verdict.accuracy:
        truth = "the reference's own output" if accuracy.truth == "reference" else f"the reference in {accuracy.truth}"
        lines.append(
            f"Accuracy: relative L2 error {accuracy.error:.1e} against {truth}, "
            f"where {settings.precision} precision allows {accuracy.allowed:.1e}."
        )
    if skipped := preparation.skipped_variants:
        lines.append(
            f"Never checked on these kinds of input, which the task's SKIP_VARIANTS turns off: {', '.join(skipped)}. "
            "No guard looks at values, so it may be wrong on them without a warning."
        )
    if verdict.extra_bytes is not None:
        lines.append(f"Extra memory: {figures.memory(verdict.extra_bytes)} for each instance, beyond the weights.")
    if packages := _packages(run.task, attempt.code):
        lines.append(f"Beside torch it imports: {', '.join(packages)}.")
    return lines + cautions(run, verdict) + limits(lacks)


def cautions(run: Run, verdict: Verdict) -> list[str]:
    """What the user of an export should know before relying on it."""
    found = []
    if verdict.timing and verdict.timing.low <= 1:
        found.append(f"It is no faster than PyTorch: {wording.speedup(verdict.timing)}.")
    elif slower := figures.slower_sizes(verdict):
        found.append(f"It is slower than PyTorch at {'; '.join(map(figures.size, slower))}.")
    if run.settings.precision == "reduced" and run.machine.kind == "cuda":
        found.append("It was timed with torch.backends.cuda.matmul.allow_tf32 = True, which is yours to set.")
    return found


def limits(lacks: list[Property]) -> list[str]:
    """What follows from each property of a drop-in that the candidate lacks."""
    return [_WITHOUT[each] for each in lacks]


def _packages(task: Task, candidate: str) -> list[str]:
    modules = {path: text for path, text in task.helpers.items() if path.endswith(".py")}
    names: set[str] = set()
    for source in (task.source, candidate, *modules.values()):
        with contextlib.suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import):
                    names |= {each.name for each in node.names}
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.add(node.module)
    embedded = {path.removesuffix(".py").partition("/")[0] for path in modules}
    return sorted({name.partition(".")[0] for name in names} - embedded - sys.stdlib_module_names - {"torch"})
