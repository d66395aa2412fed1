"""The text of the task for one kind of call to a module, once it is seen to do what the module does."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kernelagent.errors import UsageError
from kernelagent.models.capturing import caches, verification
from kernelagent.models.capturing.dimensions import Dimensions
from kernelagent.models.capturing.draws import Draws
from kernelagent.models.capturing.model_class import ModelClass, function
from kernelagent.models.capturing.recording import Seen
from kernelagent.models.capturing.sentinels import declared_by
from kernelagent.models.capturing.spelling import Code, Speller, listed
from kernelagent.models.examples import Call


class TaskText(NamedTuple):
    source: str
    calls: list[Seen]
    """At the sizes that it lists."""
    device: torch.device


def task_text(
    family: list[nn.Module],
    seen: list[Seen],
    task: Path,
    title: str,
    examples: list[Call],
    init: dict[str, Any],
    most_sizes: int = 8,
) -> TaskText:
    """`family` is the module and its parents, and `task` the file that the text is for."""
    module, *parents = family
    device = next(iter([*module.parameters(), *seen[0].call().tensors]), torch.empty(0)).device
    if device.type == "meta":
        raise UsageError("Its weights are on the meta device. Load them, or capture it before they are offloaded.")
    speller = Speller(task.parent, family)
    model_class = ModelClass(module, parents, init, seen[0], speller)
    columns = {name: [each.leaves[name] for each in seen] for name in seen[0].leaves}
    dimensions = Dimensions(columns, examples, most_sizes)
    draws = Draws(dimensions, speller, declared_by(module))
    inputs = _get_inputs(seen[0], columns, draws)
    if task.resolve() in speller.namespace.files:
        raise UsageError(f"{task} holds its source. Name another file for the task.")
    if any(re.match(rf"(from|import) {re.escape(task.stem)}\b", line) for line in speller.namespace.imports):
        raise UsageError(
            f"{task} would hide the package {task.stem}, which it imports. Name another file for the task."
        )

    def source() -> str:
        top = "\n\n".join([f'"""{speller.spell(title)[1:-1]}"""', "\n".join(speller.namespace.imports)])
        parts = [top, *speller.namespace.definitions, model_class.source(), model_class.init_inputs(), inputs]
        return "\n\n\n".join([*parts, *_terms(seen[0])]) + "\n"

    model_class.adjust(verification.build(source(), device))
    chosen = [(dimensions.size(call), seen[call]) for call in dimensions.listed()]
    # A label may fall on a masked score, which the user's never do.
    unmasked = _get_inputs(seen[0], columns, replace(draws, masks_scores=False))
    with seen[0].conditions(device):
        if unmasked != inputs and not verification.stays_finite(source(), chosen[-1], device):
            inputs = unmasked
        verification.verify(source(), module, chosen, device)
    return TaskText(source(), [each for _, each in chosen], device)


def _terms(call: Seen) -> list[str]:
    lines = [f"AUTOCAST = {call.autocast}"] * bool(call.autocast)
    if call.gradients is not None:
        floating = [any(x.is_floating_point() for x in Call((each,), {}).tensors) for each in call.arguments.values()]
        without = [place for place, name in enumerate(call.arguments) if floating[place] and name not in call.gradients]
        lines.append(f"NO_GRADIENT = {without}  # For --backward.")
    return ["\n".join(lines)] * bool(lines)


def _get_inputs(call: Seen, columns: dict[str, list[Any]], draws: Draws) -> str:
    twins, dimensions, speller = call.twins, draws.dimensions, draws.speller
    shared = {first: "shared_" + re.sub(r"\W+", "_", first).strip("_") for first in twins.values()}
    first_lines, spelt = caches.positioned(call.cache, columns, dimensions) if call.has_static_cache else ([], {})

    def drawn(name: str, leaf: Any) -> Any:
        if text := spelt.get(name) or shared.get(twins.get(name, name)):
            return Code(text)
        if isinstance(leaf, Tensor):
            return Code(draws.spell(columns[name]))
        return Code(dimensions.spell(tuple(columns[name]))) if type(leaf) is int else leaf

    values = {name: speller.spell(value) for name, value in call.map(drawn).arguments.items()}
    lines = [f"    {text.replace(chr(10), chr(10) + '    ')},  # {name}" for name, text in values.items()]
    body = ["return [", *lines, "]"] if len(values) > 1 else [f"return [{''.join(values.values())}]"]
    body = first_lines + [f"{variable} = {draws.spell(columns[name])}" for name, variable in shared.items()] + body
    sizes = [dimensions.size(call) for call in dimensions.listed()]
    text = function("get_inputs", [f"{name}={size}" for name, size in sizes[-1].items()], body)
    return f"{text}\n\n\n{listed('SIZES = [', map(speller.spell, sizes), ']')}" if dimensions.keywords else text
