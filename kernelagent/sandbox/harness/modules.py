"""Runs a task's or a candidate's file, and says where it failed."""

import importlib.util
import random
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy.random
import torch
from torch.overrides import TorchFunctionMode

from kernelagent.schema.task import Task
from kernelagent.schema.verdict import without_folders

_MESSAGE_CHARACTERS = 1500


def load_task(task: Task, device: torch.device) -> tuple[ModuleType, Callable[[], list[Any]]]:
    """The task's module, and a function that gives `Model`'s arguments, the same in every process."""
    folder = Path("task").resolve()
    for name, text in {**task.helpers, task.filename: task.source}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Already decoded, so a coding line must not apply again.
        is_python = name == task.filename or name.endswith(".py")
        (folder / name).write_text(_without_coding_line(text) if is_python else text, encoding="utf-8")
    sys.path.insert(0, str(folder))
    seed_all(0)
    with OnDevice(device):
        module = run_file(folder / task.filename, "kernelagent_task")

    def init_arguments() -> list[Any]:
        seed_all(0)
        with OnDevice(device):
            return as_arguments(getattr(module, "get_init_inputs", list)())

    return module, init_arguments


def load_candidate(source: str) -> ModuleType:
    path = Path("candidate.py").resolve()
    path.write_text(_without_coding_line(source), encoding="utf-8", errors="replace")
    return run_file(path, "kernelagent_candidate")


def run_file(path: Path, name: str) -> ModuleType:
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = str(path)
    sys.modules[name] = module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def cast_model(model: torch.nn.Module, dtype: str | None) -> None:
    """Floating parameters and buffers only. `to` would also make complex ones real."""
    if dtype:
        {"float32": model.float, "float16": model.half, "bfloat16": model.bfloat16}[dtype]()


def as_arguments(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def seed_all(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def explain(error: BaseException) -> str:
    """The exception, after the last few frames that lie in the task or the candidate."""
    scratch = Path.home()
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(f"{scratch}/")]
    lines = [f"{frame.filename}, line {frame.lineno}, in {frame.name}: {frame.line!s:.200}" for frame in frames[-4:]]
    if isinstance(error, SyntaxError):
        lines.append(f"{error.filename}, line {error.lineno}: {(error.text or '').strip():.200}")
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    # PyTorch follows a CUDA error with advice on debugging, which a model cannot take.
    text = text.split("\nSearch for `cuda")[0].split("\nCUDA kernel errors might")[0]
    lines.append(f"{type(error).__name__}: {text[:_MESSAGE_CHARACTERS]}")
    told = "\n".join(lines).replace(f"{scratch}/task/", "").replace(f"{scratch}/", "")
    return without_folders(told).encode(errors="replace").decode()


class OnDevice(TorchFunctionMode):
    """Sends what a task puts on some GPU to the device in use, be that another GPU or the CPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = tuple(map(self._redirected, args))
        kwargs = {key: self._redirected(value) if key == "device" else value for key, value in (kwargs or {}).items()}
        return func(*args, **kwargs)

    def _redirected(self, value: Any) -> Any:
        return self._device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _without_coding_line(text: str) -> str:
    lines = text.split("\n", 2)
    lines[:2] = ["#" if line.lstrip().startswith("#") and "coding" in line else line for line in lines[:2]]
    return "\n".join(lines)
