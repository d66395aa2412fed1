"""Writes a problem as a task file: its reference as it stands, then `Model`, `get_inputs` and `SIZES`."""

import re

from kernelagent.tasks.problems.formats import Definition, Drawn, Operand, Recorded, Scalar, Workload

RECORDED = "recorded.json"

_DRAWS = {
    r"(\w+_)?(r?std|var|variance)\d*": "(0.1 + torch.rand({shape}))",
    r"A_log|g": "(-5 * torch.rand({shape}))",
    r"A_cumsum": "(-0.1 * torch.rand({shape})).cumsum(-1)",
    r"probs|(attn|attention|routing)_weights": "torch.randn({shape}).softmax(-1)",
    r"\w+_mask": "(torch.rand({shape}) < 0.5)",
}
"""By a floating input's name, which is all that the formats say of its values."""

_TASK = """{reference}


class Model(torch.nn.Module):
    def forward(self, {inputs}):
        return run({inputs})


{tables}def get_inputs({keywords}):
{body}
"""


def source_of(definition: Definition, workloads: list[Workload]) -> str:
    """Where the workloads differ only in free axes, those are the sizes. Otherwise the size is a workload's number."""
    rows = [{name: each.axes[name] for name in definition.variables} | _scalars(definition, each) for each in workloads]
    varying = [name for name in rows[0] if any(row[name] != rows[0][name] for row in rows)]
    kinds = {each.type for workload in workloads for each in workload.inputs.values()}
    recorded = any(recorded_inputs(definition, each) for each in workloads)
    is_tied = definition.constraints or recorded or "custom" in kinds
    is_free = not is_tied and all(name in definition.variables and row[name] for name in varying for row in rows)
    body = [f"{name} = {axis.value}" for name, axis in definition.axes.items() if axis.value is not None]
    body += [f"{name} = {_literal(value)}" for name, value in rows[0].items() if name not in varying]
    tables, sizes = "", [{name: row[name] for name in varying} for row in rows]
    if not is_free:
        tables = "WORKLOADS = [\n" + "".join(f"    {_literal(size)},\n" for size in sizes) + "]\n\n\n"
        body += [f"{name} = WORKLOADS[workload - 1][{name!r}]" for name in varying]
        sizes = [{"workload": number + 1} for number in range(len(rows))]
    body += [f"{name} = int({axis.expression})" for name, axis in definition.axes.items() if axis.expression]
    if recorded:
        tables = f'RECORDED = json.loads(Path(__file__).with_name("{RECORDED}").read_text())\n' + tables
    if "custom" in kinds:
        # It is often called get_inputs itself.
        tables = f"custom_inputs = {definition.custom_inputs_entrypoint}\n" + tables
        known = ", ".join(f"{name!r}: {name}" for name in dict.fromkeys([*definition.axes, *rows[0]]))
        body.append(f"custom = custom_inputs({{{known}}}, torch.empty(0).device)")
    body += ["return [", *(f"    {_argument(definition, name, workloads[0])}," for name in definition.inputs), "]"]
    imports = "import json\nfrom pathlib import Path\n\n" * recorded + "import torch"
    sizes = list({repr(size): size for size in sizes}.values())
    return _TASK.format(
        reference=f"{definition.reference.rstrip()}\n\n\n{imports}",
        inputs=", ".join(definition.inputs),
        tables=tables,
        keywords=", ".join(f"{name}={value}" for name, value in sizes[0].items()),
        body="\n".join(f"    {line}" for line in body),
    ) + f"\n\nSIZES = {sizes}\n" * (len(sizes) > 1)


def recorded_inputs(definition: Definition, workload: Workload) -> dict[str, Recorded]:
    """Indices and offsets mean something only as they were recorded. Floats are drawn, as the judge needs new ones."""
    return {
        name: each
        for name, operand in definition.inputs.items()
        if isinstance(each := workload.inputs.get(name), Recorded) and "float" not in operand.dtype
    }


def _scalars(definition: Definition, workload: Workload) -> dict[str, float]:
    return {name: each.value for name in definition.inputs if isinstance(each := workload.inputs.get(name), Scalar)}


def _literal(value: object) -> str:
    return re.sub(r"(?<![\w'])(inf|nan)\b", r"torch.\1", repr(value))


def _argument(definition: Definition, name: str, workload: Workload) -> str:
    operand, given = definition.inputs[name], workload.inputs.get(name, Drawn())
    if given.type == "scalar":
        return name
    if given.type == "custom":
        return f"custom[{name!r}]"
    if name in recorded_inputs(definition, workload):
        return f"torch.tensor(RECORDED[workload - 1][{name!r}], dtype=torch.{operand.dtype})"
    return f"{_draw(name, operand)}.to(torch.{operand.dtype})" + ".item()" * (operand.shape is None)


def _draw(name: str, operand: Operand) -> str:
    axes = list(map(str, operand.shape or []))
    shape = f"[{', '.join(axes)}]"
    if "float" not in operand.dtype:
        low, high = {"bool": (0, 2), "int8": (-128, 128)}.get(operand.dtype, (-1024, 1024))
        return f"torch.randint({low}, {high}, {shape})"
    if len(axes) > 1 and axes[-1] == axes[-2] and name in ("attention_mask", "causal_mask"):
        return f"torch.full({shape}, torch.finfo(torch.{operand.dtype}).min).triu(1)"
    if draw := next((draw for names, draw in _DRAWS.items() if re.fullmatch(names, name)), None):
        return draw.format(shape=shape)
    if len(axes) > 1 and re.search(r"(weight|proj)s?\d*$", name):
        return f"(torch.randn({shape}) * ({axes[-1]}) ** -0.5)"
    return f"torch.randn({shape})"
