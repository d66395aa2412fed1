"""Writes the files of a capture, and replaces none unasked."""

import dataclasses
import enum
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from kernelagent.errors import UsageError
from kernelagent.models.capturing.recording import Seen
from kernelagent.sandbox.harness.buffer import exact_copy

Writer = Callable[[Path], object]


def require_vacant(paths: list[Path], force: bool) -> None:
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("The task, the inputs and the weights each need a file of their own.")
    for path in paths:
        with _writing(path):
            if path.exists() and not path.is_file():
                raise UsageError(f"{path} is not a plain file. Name another.")
        if os.path.lexists(path) and not force:
            raise UsageError(f"{path} exists. Name another file, or pass force=True to replace it.")


def write_all(writers: dict[Path, Writer]) -> None:
    """All are drafted before any takes its place."""
    drafts = {}
    with ExitStack() as stack:
        for path, write in writers.items():
            with _writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                drafts[path] = Path(stack.enter_context(TemporaryDirectory(dir=path.parent, prefix=".")), path.name)
                write(drafts[path])
        for path, draft in drafts.items():
            with _writing(path):
                draft.replace(path)


def write_inputs(calls: list[Seen], path: Path) -> None:
    torch.save([_loadable(tuple(seen.arguments.values())) for seen in calls], path)


def _loadable(value: Any) -> Any:
    """`weights_only` loads none of the user's classes. An enum is left out, and so comes from `get_inputs`."""
    if isinstance(value, Tensor):
        return exact_copy(value, device=torch.device("cpu"))
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        items = _loadable(dict(enumerate(value)))
        return tuple(items.values()) if len(items) == len(value) else items
    if isinstance(value, dict):
        return {key: _loadable(item) for key, item in value.items() if not isinstance(item, enum.Enum)}
    return value


def write_weights(module: nn.Module, path: Path) -> None:
    state = module.state_dict()
    copies = {name: value.cpu().contiguous().clone() for name, value in state.items() if isinstance(value, Tensor)}
    if path.suffix == ".safetensors":
        safetensors.torch.save_file(copies, path)
    else:
        torch.save(copies, path)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another place.") from None
