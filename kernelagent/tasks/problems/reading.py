"""Finds and reads a problem's files, without running them."""

import ast
import json
import math
import os
import re
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kernelagent.errors import TaskError
from kernelagent.schema.task import Task
from kernelagent.tasks.problems.formats import Definition, Drawn, Recorded, Workload
from kernelagent.tasks.problems.source import RECORDED, recorded_inputs, source_of

DEFINITION = "definition.json"
MOST_WORKLOADS = 16
"""As many as `SIZES` may list."""
MOST_RECORDED = 1 << 18
"""Elements of one tensor, which is stored with the task as text."""
Model = TypeVar("Model", bound=BaseModel)


def is_problem(path: Path) -> bool:
    """A definition, or a folder with one."""
    return path.suffix == ".json" or os.path.isfile(path / DEFINITION)  # noqa: PTH113, as it raises nothing.


def has_workloads(file: Path) -> bool:
    return file.suffix == ".json" and (workloads := _workloads_of(file)) is not None and workloads.is_file()


def read_problem(path: Path) -> Task:
    file = path / DEFINITION if path.is_dir() else path
    definition = _parsed(Definition, _text(file), str(file))
    workloads = _spread(_read_workloads(file, definition))
    recorded = [
        {name: _values(file, name, each) for name, each in recorded_inputs(definition, one).items()}
        for one in workloads
    ]
    try:
        source = source_of(definition, workloads)
        ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise TaskError(f"{file}: its reference, a shape or an axis's expression is not Python: {error}.") from None
    helpers = {RECORDED: json.dumps(recorded, separators=(",", ":"))} if any(recorded) else {}
    return Task(
        filename=re.sub(r"\W+", "_", definition.name, flags=re.ASCII)[:100] + ".py", source=source, helpers=helpers
    )


def _workloads_of(file: Path) -> Path | None:
    """flashinfer-bench keeps those of `definitions/KIND/NAME.json` in `workloads/KIND/NAME.jsonl`."""
    if file.name == DEFINITION:
        return file.with_name("workload.jsonl")
    folder = next((each for each in file.absolute().parents if each.name == "definitions"), None)
    return folder and folder.with_name("workloads") / file.absolute().relative_to(folder).with_suffix(".jsonl")


def _read_workloads(file: Path, definition: Definition) -> list[Workload]:
    if not (path := _workloads_of(file)):
        raise TaskError(f"{file} has no workloads. Name it {DEFINITION}, and put them beside it in workload.jsonl.")
    workloads = {}
    for number, line in enumerate(_text(path).split("\n"), 1):
        if line.strip():
            workload = _parsed(Workload, line, f"{path}, line {number}")
            if missing := [name for name in definition.variables if name not in workload.axes]:
                raise TaskError(f"{path}, line {number}: it gives no value for the axis {missing[0]}.")
            workloads[workload.model_dump_json()] = workload
    if not workloads:
        raise TaskError(f"{path} lists no workload.")
    kinds = {(name, each.inputs.get(name, Drawn()).type) for each in workloads.values() for name in definition.inputs}
    if len(kinds) > len(definition.inputs):
        raise TaskError(f"{path} gives an input in two ways, such as random and scalar. Keep the workloads of one.")
    if "custom" in dict(kinds).values() and not definition.custom_inputs_entrypoint:
        raise TaskError(f"{path} has custom inputs, and {file} names no custom_inputs_entrypoint.")
    return list(workloads.values())


def _spread(workloads: list[Workload]) -> list[Workload]:
    """From the smallest to the largest. Of too many, those at even steps."""
    ordered, count = (
        sorted(workloads, key=lambda each: math.prod(each.axes.values())),
        min(len(workloads), MOST_WORKLOADS),
    )
    return [ordered[step * (len(ordered) - 1) // max(1, count - 1)] for step in range(count)]


def _values(file: Path, name: str, recorded: Recorded) -> object:
    from safetensors import SafetensorError, safe_open

    blob = next(filter(os.path.isfile, (folder / recorded.path for folder in file.absolute().parents)), None)
    if not blob:
        raise TaskError(f"The input {name} of {file} is in {recorded.path}, which no folder above it has. Download it.")
    try:
        with safe_open(blob, framework="numpy") as tensors:  # type: ignore[no-untyped-call, unused-ignore]
            if math.prod(tensors.get_slice(recorded.tensor_key).get_shape()) > MOST_RECORDED:
                raise TaskError(f"The input {name} of {file} has more than {MOST_RECORDED:,} recorded values.")
            return tensors.get_tensor(recorded.tensor_key).tolist()
    except (SafetensorError, OSError, TypeError) as error:
        raise TaskError(
            f"Cannot read {recorded.tensor_key} from {recorded.path}: {error}. If it is in Git LFS, run `git lfs pull`."
        ) from None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TaskError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise TaskError(f"Cannot decode {path}: {error}. Save it as UTF-8.") from None


def _parsed(kind: type[Model], text: str, place: str) -> Model:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise TaskError(
            ": ".join([f"{place} is no {kind.__name__.lower()}", *map(str, first["loc"]), first["msg"]]) + "."
        ) from None
