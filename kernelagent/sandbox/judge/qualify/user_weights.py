"""Finds the task's weights in the user's checkpoint."""

from collections import Counter
from pathlib import Path

from torch import Tensor, nn

from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.qualify.user_files import Readers, convertible, kind, open_weights, some
from kernelagent.sandbox.judge.refusal import Unfit


def read_weights(path: Path, prefix: str, model: nn.Module) -> dict[str, Tensor]:
    """By the model's own names, and on the CPU."""
    wanted = {name: tensor for name, tensor in gather(model)[0].items() if not name.endswith("num_batches_tracked")}
    if not wanted:
        raise Unfit("The task's Model has no weights, so leave out --weights.")
    readers, namings = open_weights(path), _namings(list(wanted))
    prefix += "." * bool(prefix and not prefix.endswith("."))
    naming = max(namings, key=lambda keys: sum(prefix + key in readers for key in keys.values()))
    keys = {name: prefix + key for name, key in naming.items()}
    # Tied weights are saved once.
    saved = {wanted[name].data_ptr() for name, key in keys.items() if key in readers}
    if missing := [key for name, key in keys.items() if key not in readers and wanted[name].data_ptr() not in saved]:
        raise Unfit(f"The --weights file lacks {some(missing)}. {_advice(readers, namings)}")
    found = {name: readers[key]() for name, key in keys.items() if key in readers}
    if misfits := [
        f"{keys[name]} is {kind(tensor)}, not {kind(wanted[name])}"
        for name, tensor in found.items()
        if tensor.shape != wanted[name].shape or not convertible(tensor, wanted[name])
    ]:
        raise Unfit(f"The --weights file does not fit the task's Model: {some(misfits)}. Check get_init_inputs.")
    return {name: tensor.to(wanted[name].dtype, copy=True) for name, tensor in found.items()}


def _namings(names: list[str]) -> list[dict[str, str]]:
    """As they are; and, where the task's Model only wraps a module, as that module has them."""
    namings = [dict(zip(names, names, strict=True))]
    while len({key.partition(".")[0] for key in namings[-1].values()}) == 1 and "." in namings[-1][names[0]]:
        namings.append({name: key.partition(".")[2] for name, key in namings[-1].items()})
    return namings


def _advice(readers: Readers, namings: list[dict[str, str]]) -> str:
    for naming in namings:
        prefixes = Counter(
            key.removesuffix(end) for key in readers for end in naming.values() if f".{key}".endswith(f".{end}")
        )
        if whole := [prefix for prefix, count in prefixes.items() if count == len(naming)]:
            return f"It has all of the task's weights under --weights-prefix {some([repr(each) for each in whole])}."
    return f"No key prefix gives all of the task's weights. Its keys are {some(list(readers))}."
