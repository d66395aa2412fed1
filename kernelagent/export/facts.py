"""Spells what was verified as Python: the fields of the runtime's `Verified`. Text from a task goes in as a literal."""

import ast
import re
from collections.abc import Iterable

from kernelagent.export.runtime.digests import source_digest
from kernelagent.runs import figures
from kernelagent.runs.record import Bench, Run
from kernelagent.schema.preparation import ClassSource, Form, Formula, Preparation, Value
from kernelagent.schema.verdict import Verdict


def facts_of(run: Run, here: Bench, verdict: Verdict) -> dict[str, str]:
    """`verdict` is that of the bare candidate, on this machine."""
    known, dtype = here.preparation, run.settings.dtype
    capabilities = {
        tuple(map(int, re.findall(r"\d+", m.capability))) for m in (run.machine, here.machine) if m.capability
    }
    plain = {
        "device": here.machine.kind,
        "capabilities": sorted(capabilities),
        "mode": run.settings.mode,
        "tolerance": min(1.0, max(0.0, verdict.accuracy.allowed)) if verdict.accuracy else 0.0,
        "lacks": verdict.lacks,
        "replays": verdict.graph_ms is not None,
        "written_inputs": known.written_inputs,
        "written": known.written,
        "gradients": known.gradients,
        "upstream": known.upstream,
        "skipped": known.skipped_variants,
        "inputs": {value.name: value.dtype if value.shape is None else len(value.shape) for value in known.inputs},
        "outputs": [value.name for value in _tensors(known.outputs)],
        "spans": {keyword: (span.low, span.high, span.step) for keyword, span in known.spans.items()},
        "max_product": known.max_product,
        "served": figures.size_range(known) if known.spans else "",
    }
    forms = {form.name: form for form in known.forms}
    listed = [f"({each.size!a}, {_layouts([*each.inputs, *_tensors(each.outputs)], {})})" for each in known.sizes]
    return {name: ascii(value) for name, value in plain.items()} | {
        "dtype": _dtype(dtype) if dtype else "None",
        "autocast": _dtype(known.autocast) if known.autocast else "None",
        "sizes": f"lambda given: {_sizes(known)}",
        "layouts": f"lambda size: {_layouts([*known.inputs, *_tensors(known.outputs)], forms)}",
        "listed": f"[{', '.join(listed)}]",
        "sources": _table(f"{each.name!a}: {_digested(each)!a}" for each in known.sources),
    }


def _tensors(outputs: list[Value]) -> list[Value]:
    """The judge lists any other output under a name such as `output[1] (None)`, and what a call writes to."""
    return [value for value in outputs if value.name.startswith("output") and not value.name.endswith(")")]


def _table(rows: Iterable[str]) -> str:
    return "{" + "".join(f"\n        {row}," for row in rows) + "\n    }"


def _dtype(name: str) -> str:
    return f"torch.{name}" if re.fullmatch(r"[a-z]\w*", name, re.ASCII) else "None"


def _layouts(values: list[Value], forms: dict[str, Form]) -> str:
    """Of those that can be spelt."""
    return _table(f"{value.name!a}: {text}" for value in values if (text := _layout(value, forms.get(value.name))))


def _layout(value: Value, form: Form | None) -> str | None:
    if value.shape is None:
        text = _literal(value) if form is None else _formula(form.value) if form.value else None
        return text and f"Layout(value={text})"
    if form is None:
        return f"Layout({_dtype(value.dtype)}, {value.shape}, {value.strides})"
    shape, strides = ([each and _formula(each) for each in part or []] for part in (form.shape, form.strides))
    if form.contiguous:
        strides = [" * ".join(f"({each})" for each in shape[axis + 1 :]) or "1" for axis in range(len(shape))]
    if None in shape + strides:
        return None
    return f"Layout({_dtype(value.dtype)}, [{', '.join(map(str, shape))}], [{', '.join(map(str, strides))}])"


def _literal(value: Value) -> str | None:
    if value.literal is None:
        return "..."
    if value.literal in ("inf", "-inf"):
        return f"float({value.literal!a})"
    return (
        ascii(ast.literal_eval(value.literal)) if value.dtype in ("int", "float", "bool", "str", "NoneType") else None
    )


def _formula(formula: Formula) -> str:
    if not (formula.keywords and formula.factor):
        return str(formula.factor + formula.offset)
    factors = [str(formula.factor)] * (formula.factor != 1) + [f"size[{keyword!a}]" for keyword in formula.keywords]
    return " * ".join(factors) + (f" + {formula.offset}" if formula.offset else "")


def _sizes(known: Preparation) -> str:
    """Solves for each keyword in turn. Where that is stuck, as at `batch * seq`, the shortest range is gone through."""
    products = [
        (formula.keywords, _product(formula, seen))
        for form in known.forms
        if form.name.startswith("inputs")
        for formula, seen in _observed(form)
        if formula and formula.keywords and formula.factor
    ]
    names: dict[str, str] = {}
    loops = []
    while left := [keyword for keyword in known.spans if keyword not in names]:
        solvable = [(keywords, text) for keywords, text in products if sum(each in left for each in keywords) == 1]
        if solvable:
            keywords, text = min(solvable, key=lambda each: len(each[0]))
            keyword = next(each for each in keywords if each in left)
            values = f"[{text}{''.join(f' // max(1, {names[each]})' for each in keywords if each != keyword)}]"
        else:
            keyword = min(left, key=lambda each: known.spans[each].high - known.spans[each].low)
            span, shows = known.spans[keyword], any(keyword in keywords for keywords, _ in products)
            values = f"range({span.low}, {span.high + 1}, {span.step})" if shows else f"[{span.low}]"
        names[keyword] = f"k{len(names)}"
        loops.append(f" for {names[keyword]} in {values}")
    size = ", ".join(f"{keyword!a}: {names[keyword]}" for keyword in known.spans)
    listed = [{keyword: each.size[keyword] for keyword in known.spans} for each in known.sizes]
    is_solved = all(any(keyword in keywords for keywords, _ in products) for keyword in known.spans)
    return f"[{{{size}}}{''.join(loops)}]" + ("" if is_solved else f" + {listed!a}")


def _observed(form: Form) -> list[tuple[Formula | None, str]]:
    if form.shape is None:
        return [(form.value, f"given[{form.name!a}]")]
    return [(formula, f"given[{form.name!a}].shape[{axis}]") for axis, formula in enumerate(form.shape)]


def _product(formula: Formula, seen: str) -> str:
    text = f"({seen} - {formula.offset})" if formula.offset else seen
    return text if formula.factor == 1 else f"{text} // {formula.factor}"


def _digested(source: ClassSource) -> tuple[str, dict[str, str]]:
    """The source opens with the constants that it uses."""
    *constants, definition = ast.parse(source.source).body
    lines = source.source.split("\n")
    values = dict(lines[each.lineno - 1].split(" = ", 1) for each in constants)
    return source_digest(lines, definition), values
