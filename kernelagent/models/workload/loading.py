"""Imports a workload's file, and runs it in the same way each time."""

import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kernelagent.errors import UsageError
from kernelagent.models.capturing.constructor_calls import remembering
from kernelagent.models.capturing.guesses import is_setting
from kernelagent.sandbox.harness.modules import seed_all
from kernelagent.schema.verdict import without_folders


class Loaded:
    def __init__(self, file: Path) -> None:
        sys.argv, spec = [str(file)], importlib.util.spec_from_file_location("kernelagent_workload", file)
        assert spec and spec.loader
        self._module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._module)
        if missing := [name for name in ("get_model", "run") if not callable(getattr(self._module, name, None))]:
            raise UsageError(f"It defines no {missing[0]}. A workload has get_model() and run(model).")
        self.seed()  # Every process then has the same random weights.
        with remembering(is_setting):
            model = self._module.get_model()
        if not isinstance(model, nn.Module):
            raise UsageError(f"get_model() returns a {type(model).__name__}, not a torch.nn.Module.")
        self.model: nn.Module = getattr(model, "_orig_mod", model)  # How it is compiled is for us to try.
        self.trains = True

    def run(self, model: nn.Module | None = None) -> Any:
        self.seed()
        return self.run_unseeded(model)

    def run_unseeded(self, model: nn.Module | None = None) -> Any:
        with torch.set_grad_enabled(self.trains):
            return self._module.run(self.model if model is None else model)

    def seed(self) -> None:
        seed_all(0)
        torch.manual_seed(0)  # Also a GPU that has yet to start.


def explain(error: BaseException, file: Path) -> str:
    """The exception, after the last lines of the user's own that led to it."""
    if isinstance(error, UsageError):
        return str(error)[:4000]
    frames = [each for each in traceback.extract_tb(error.__traceback__) if Path(each.filename).parent == file.parent]
    lines = [f"{each.filename}, line {each.lineno}: {each.line!s:.200}" for each in frames[-3:]]
    return without_folders("\n".join([*lines, f"{type(error).__name__}: {str(error).strip():.1500}"]))
