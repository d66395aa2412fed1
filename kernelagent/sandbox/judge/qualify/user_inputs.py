"""Turns the user's saved arguments into calls of the task, laid out as `get_inputs` lays them out."""

import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import exact_copy
from kernelagent.sandbox.harness.values import Inputs, leaves
from kernelagent.sandbox.judge.inputs.sampler import SEED
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask
from kernelagent.sandbox.judge.qualify.user_files import (
    convertible,
    is_safetensors,
    kind,
    open_checkpoint,
    open_safetensors,
    some,
)
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.preparation import Formula
from kernelagent.schema.profile import Size

MOST_CALLS = 64
_MOST_SIZES_TRIED = 1 << 20

Arguments = dict[str, Any]
"""One call's leaves, by a dotted path that starts with the argument's position, such as `1.0`."""


def read_inputs(path: Path, reference: Reference, qualified: QualifiedTask) -> list[Inputs]:
    """On the CPU."""
    parameters = list(inspect.signature(reference.model.forward).parameters)
    wanted = {_dotted(value.name) for value in qualified.task_sizes[0].inputs if value.shape is not None}
    calls = _from_safetensors(path, parameters) if is_safetensors(path) else _from_pickle(path, parameters, wanted)
    if not 0 < len(calls) <= MOST_CALLS:
        raise Unfit(f"The --inputs file holds {len(calls)} calls. It takes 1 to {MOST_CALLS}.")
    found = []
    for number, call in enumerate(calls, 1):
        where = f"In call {number} of the --inputs file,"
        if _tensors(call) != wanted:
            raise Unfit(
                f"{where} the tensors are at {some(sorted(_tensors(call))) or 'no place'}, but get_inputs has them at "
                f"{some(sorted(wanted))}. Save a tuple of forward's arguments, or a list of such tuples."
            )
        own = reference.sampler.draw("own", SEED, _size_of(call, qualified, where))
        found.append(_filled(own, call, reference.sampler.changing, where))
    return found


def _from_safetensors(path: Path, parameters: list[str]) -> list[Arguments]:
    calls: dict[str, Arguments] = {}
    for key, read in open_safetensors(path, "--inputs").items():
        call, _, place = key.rpartition("/")
        calls.setdefault(call, {})[_by_position(place, parameters)] = read()
    return [calls[name] for name in sorted(calls, key=lambda name: (len(name), name))]


def _from_pickle(path: Path, parameters: list[str], wanted: set[str]) -> list[Arguments]:
    def arguments(call: Any) -> Arguments:
        found = leaves(call if isinstance(call, list | tuple | dict) else [call], "inputs")
        return {_by_position(_dotted(name), parameters): leaf for name, leaf in found}

    content = open_checkpoint(path, "--inputs")
    if _tensors(arguments(content)) == wanted or not isinstance(content, list | tuple):
        return [arguments(content)]
    several = [arguments(call) for call in content]
    # If it fits neither way, the complaint is about the likelier.
    return (
        several
        if isinstance(content, list) or _tensors(several[0] if several else {}) == wanted
        else [arguments(content)]
    )


def _dotted(name: str) -> str:
    """`inputs[1]['cos']` is `1.cos`."""
    return re.sub(r"\['?([^\]']*)'?\]", r".\1", name).removeprefix("inputs.")


def _by_position(place: str, parameters: list[str]) -> str:
    first, dot, rest = place.partition(".")
    return f"{parameters.index(first)}{dot}{rest}" if first in parameters else place


def _tensors(call: Arguments) -> set[str]:
    return {place for place, leaf in call.items() if isinstance(leaf, Tensor)}


def _size_of(call: Arguments, qualified: QualifiedTask, where: str) -> Size:
    if (unlisted := qualified.unlisted) is None:
        return {}
    equations = list(_equations(call, qualified))
    choices = {
        keyword: [
            value
            for value in range(span.low, span.high + 1, span.step)
            if all(rule.at({keyword: value}) == n for rule, n in equations if set(rule.keywords) == {keyword})
        ]
        for keyword, span in unlisted.range.spans.items()
    }
    others = (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))
    shapes = {place: list(call[place].shape) for place in _tensors(call)}
    for task_size in qualified.task_sizes:
        same = shapes == {_dotted(value.name): value.shape for value in task_size.inputs if value.shape is not None}
        if same and all(rule.at(task_size.size) == n for rule, n in equations):
            return task_size.size
    for size in itertools.islice(others, _MOST_SIZES_TRIED):
        if all(rule.at(size) == n for rule, n in equations) and size in unlisted.range:
            return size
    told = some([f"{place} {shape}" for place, shape in sorted(shapes.items())])
    raise Unfit(f"{where} the shapes ({told}) are those of no size in the range of SIZES. List its size there.")


def _equations(call: Arguments, qualified: QualifiedTask) -> Iterator[tuple[Formula, int]]:
    for form in qualified.preparation.forms:
        leaf = call.get(_dotted(form.name))
        if isinstance(leaf, Tensor):
            yield from ((rule, n) for rule, n in zip(form.shape or [], leaf.shape, strict=False) if rule)
        elif form.value and type(leaf) is int:
            yield form.value, leaf


def _filled(own: Inputs, call: Arguments, changing: set[str], where: str) -> Inputs:
    """The task's own draw, with the user's values in its tensors."""
    own = own.map(lambda _, tensor: exact_copy(tensor, device=torch.device("cpu")))
    places = {_dotted(name): (name, leaf) for name, leaf in leaves(own.arguments(), "inputs")}
    for place, given in call.items():
        name, leaf = places.get(place, ("", None))
        if isinstance(leaf, Tensor):
            _copy(given, leaf, f"{where} argument {place}")
        elif name not in changing and given != leaf:
            raise Unfit(f"{where} argument {place} is not what get_inputs gives, on which a candidate may rely.")
    if not all(torch.equal(places[p][1].nan_to_num(), call[p].to(places[p][1]).nan_to_num()) for p in _tensors(call)):
        raise Unfit(f"{where} values differ that get_inputs keeps in one place, by expanding or repeating a tensor.")
    return own


def _copy(given: Tensor, place: Tensor, what: str) -> None:
    if given.shape != place.shape:
        raise Unfit(
            f"{what} has shape {list(given.shape)}, but get_inputs gives {list(place.shape)}. A candidate serves only "
            "the task's shapes, so change get_inputs or SIZES."
        )
    if not convertible(given, place):
        raise Unfit(f"{what} is {kind(given)}, but get_inputs gives {kind(place)}.")
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in place.stride())
    place[once].copy_(given[once])
