"""Writes the task for one submodule of a live model."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from kernelagent.errors import UsageError
from kernelagent.export.runtime.output_layer import output_layers
from kernelagent.models.capturing import saving
from kernelagent.models.capturing.recording import Recorder, lineage
from kernelagent.models.capturing.spelling import snake_case
from kernelagent.models.capturing.task_text import TaskText, task_text
from kernelagent.models.examples import Examples, Function
from kernelagent.models.fusion import warn_of_bypassed

File = str | PathLike[str]

_log = logging.getLogger("kernelagent")


def capture(
    model: nn.Module | Callable[..., Any],
    path: str,
    example_inputs: Any,
    output: File | None = None,
    *,
    backward: bool = False,
    init: Mapping[str, Any] | None = None,
    save_inputs: File | None = None,
    save_weights: File | None = None,
    force: bool = False,
) -> Path:
    """Runs the model on the examples, and writes the task for the submodule at `path`. Returns the task's file.

    One example is a tensor, a tuple of positional arguments or a dict of keywords. A list holds several. A function
    of the model, such as `lambda model: model.generate(...)`, makes its own calls. Further kinds of call than the
    most frequent get the files `NAME_2.py` and so on.
    `backward` runs it in train mode and with gradients, and writes a task for `--backward`.
    `init` gives arguments of the submodule's constructor by name, where they cannot be worked out.
    `save_inputs` and `save_weights` name files for `--inputs` and `--weights`. Only `force` replaces a file.
    """
    examples = Examples(Function.around(model), example_inputs)
    family = lineage(examples.model, path)
    module = family[0]
    name = module.forward.__name__ if isinstance(module, Function) else type(module).__name__
    with_loss = output_layers(examples.model) if backward and path.endswith("lm_head") else nullcontext()
    task = Path(output or f"{snake_case(name)}_task.py").expanduser()
    inputs, weights = (Path(file).expanduser() if file else None for file in (save_inputs, save_weights))
    if task.suffix != ".py" or (inputs and inputs.suffix == ".safetensors"):
        raise UsageError("Name a .py file for the task, and a .pt file for the inputs, which keeps their strides.")
    saving.require_vacant([file for file in (task, inputs, weights) if file], force)
    try:
        with examples.undisturbed(trains=backward), with_loss:
            with Recorder(module, steps_apart=not examples.calls) as recorder:
                examples.run()
            title, given = f"{name}, captured from {path or 'a model'}.", dict(init or {})
            texts = [task_text(family, seen, task, title, examples.calls, given) for seen in recorder.kinds().values()]
            warn_of_bypassed(examples, [module])
    except UsageError as error:
        raise UsageError(f"Cannot capture {path or 'the model'} ({name}). {error}") from error.__cause__
    writers = _writers(texts, task, inputs) | ({weights: partial(saving.write_weights, module)} if weights else {})
    saving.require_vacant(list(writers), force)
    saving.write_all(writers)
    if others := [str(_numbered(task, number)) for number in range(1, len(texts))]:
        _log.warning(
            "Its calls differ in kind, so there are further tasks: %s. Their exports chain.", ", ".join(others)
        )
    return task


def _writers(texts: list[TaskText], task: Path, inputs: Path | None) -> dict[Path, saving.Writer]:
    writers: dict[Path, saving.Writer] = {}
    for number, text in enumerate(texts):
        writers[_numbered(task, number)] = partial(Path.write_text, data=text.source, encoding="utf-8")
        writers |= {_numbered(inputs, number): partial(saving.write_inputs, text.calls)} if inputs else {}
    return writers


def _numbered(file: Path, number: int) -> Path:
    return file.with_stem(f"{file.stem}_{number + 1}") if number else file
