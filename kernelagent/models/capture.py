"""Writes the task for one submodule of a live model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.errors import UsageError
from kernelagent.models import saving, verification
from kernelagent.models.construction import recover
from kernelagent.models.dimensions import Dimensions
from kernelagent.models.draws import Draws
from kernelagent.models.examples import Call, calls_of, undisturbed
from kernelagent.models.fusion import warn_of_bypassed
from kernelagent.models.model_class import ModelClass, function
from kernelagent.models.recording import Seen, lineage, record
from kernelagent.models.sentinels import declared_by
from kernelagent.models.spelling import Code, Speller, listed

File = str | PathLike[str]


def capture(
    model: nn.Module,
    path: str,
    example_inputs: Any,
    output: File | None = None,
    *,
    init: Mapping[str, Any] | None = None,
    save_inputs: File | None = None,
    save_weights: File | None = None,
    force: bool = False,
) -> Path:
    """Runs the model on the examples, and writes the task for the submodule at `path`. Returns the task's file.

    One example is a tensor, a tuple of positional arguments or a dict of keywords. A list holds several.
    `init` gives arguments of the submodule's constructor by name, where they cannot be worked out.
    `save_inputs` and `save_weights` name files for `--inputs` and `--weights`. Only `force` replaces a file.
    """
    examples = calls_of(model, example_inputs)
    family = lineage(model, path)
    module = family[0]
    task = Path(output or f"{_snake_case(type(module).__name__)}_task.py").expanduser()
    inputs, weights = (Path(file).expanduser() if file else None for file in (save_inputs, save_weights))
    if task.suffix != ".py" or (inputs and inputs.suffix == ".safetensors"):
        raise UsageError("Name a .py file for the task, and a .pt file for the inputs, which keeps their strides.")
    saving.require_vacant([file for file in (task, inputs, weights) if file], force)
    try:
        with undisturbed(model, examples):
            source, calls = _checked_source(family, path, examples, dict(init or {}), task)
            warn_of_bypassed(model, examples, [module])
    except UsageError as error:
        raise UsageError(
            f"Cannot capture {path or 'the model'} ({type(module).__name__}). {error}"
        ) from error.__cause__
    writers: dict[Path, saving.Writer] = {task: lambda draft: draft.write_text(source, encoding="utf-8")}
    writers |= {inputs: partial(saving.write_inputs, calls)} if inputs else {}
    writers |= {weights: partial(saving.write_weights, module)} if weights else {}
    saving.write_all(writers)
    return task


def _checked_source(
    family: list[nn.Module], path: str, examples: list[Call], init: dict[str, Any], task: Path
) -> tuple[str, list[Seen]]:
    """The task's text, and the calls at the sizes that it lists."""
    module, *parents = family
    seen = record(family[-1], module, examples)
    device = next(iter([*module.parameters(), *seen[0].call().tensors]), torch.empty(0)).device
    if device.type == "meta":
        raise UsageError("Its weights are on the meta device. Load them, or capture it before they are offloaded.")
    speller = Speller(task.parent, family)
    model_class = ModelClass(module, recover(module, parents, init), seen[0], speller)
    columns = {name: [each.leaves[name] for each in seen] for name in seen[0].leaves}
    dimensions = Dimensions(columns, examples)
    draws = Draws(dimensions, speller, declared_by(module))
    inputs = _get_inputs(seen[0], columns, draws)
    if task.resolve() in speller.namespace.files:
        raise UsageError(f"{task} holds its source. Name another file for the task.")
    if any(re.match(rf"(from|import) {re.escape(task.stem)}\b", line) for line in speller.namespace.imports):
        raise UsageError(
            f"{task} would hide the package {task.stem}, which it imports. Name another file for the task."
        )
    title = f"{type(module).__name__}, captured from {path or 'a model'}."

    def source() -> str:
        top = "\n\n".join([f'"""{speller.spell(title)[1:-1]}"""', "\n".join(speller.namespace.imports)])
        parts = [top, *speller.namespace.definitions, model_class.source(), model_class.init_inputs(), inputs]
        return "\n\n\n".join(parts) + "\n"

    model_class.adjust(verification.build(source(), device))
    chosen = [(dimensions.size(call), seen[call]) for call in dimensions.listed()]
    # A label may fall on a masked score, which the user's never do.
    unmasked = _get_inputs(seen[0], columns, replace(draws, masks_scores=False))
    if unmasked != inputs and not verification.stays_finite(source(), chosen[-1], device):
        inputs = unmasked
    verification.verify(source(), module, chosen, device)
    return source(), [each for _, each in chosen]


def _get_inputs(call: Seen, columns: dict[str, list[Any]], draws: Draws) -> str:
    twins, dimensions, speller = call.twins, draws.dimensions, draws.speller
    shared = {first: "shared_" + re.sub(r"\W+", "_", first).strip("_") for first in twins.values()}

    def drawn(name: str, leaf: Any) -> Any:
        if variable := shared.get(twins.get(name, name)):
            return Code(variable)
        if isinstance(leaf, Tensor):
            return Code(draws.spell(columns[name]))
        return Code(dimensions.spell(tuple(columns[name]))) if type(leaf) is int else leaf

    values = {name: speller.spell(value) for name, value in call.map(drawn).arguments.items()}
    lines = [f"    {text.replace(chr(10), chr(10) + '    ')},  # {name}" for name, text in values.items()]
    body = ["return [", *lines, "]"] if len(values) > 1 else [f"return [{''.join(values.values())}]"]
    body = [f"{variable} = {draws.spell(columns[name])}" for name, variable in shared.items()] + body
    sizes = [dimensions.size(call) for call in dimensions.listed()]
    text = function("get_inputs", [f"{name}={size}" for name, size in sizes[-1].items()], body)
    return f"{text}\n\n\n{listed('SIZES = [', map(speller.spell, sizes), ']')}" if dimensions.keywords else text


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
