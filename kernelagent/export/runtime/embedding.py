"""Runs the embedded task and candidate as the judge did, and leaves the user's process as it was."""

import builtins
import contextlib
import functools
import linecache
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Files:
    """The files beside the task become a private package, so that they hide no module of the user's."""

    def __init__(self, name: str, helpers: dict[str, str]) -> None:
        self._name, self._tops = name, {path.partition("/")[0].removesuffix(".py") for path in helpers}
        self._scratch = tempfile.TemporaryDirectory() if helpers else None
        self._folder = Path(self._scratch.name if self._scratch else name)
        self._builtins = vars(builtins) | {"__import__": self._import}
        package = sys.modules[name] = ModuleType(name)
        vars(package).update(__path__=[str(self._folder)])
        self._helpers = helpers
        for path, text in helpers.items():
            (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / path).write_text(text, encoding="utf-8")

    def run(self, file: str, source: str) -> ModuleType:
        """A new module each time, so that nothing is left over in its globals."""
        name = f"{self._name}.{file.removesuffix('.py').removesuffix('/__init__').replace('/', '.')}"
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(__file__=str(self._folder / file), __builtins__=self._builtins)
        if file.endswith("/__init__.py"):
            vars(module).update(__path__=[])
        exec(_compiled(source, str(self._folder / file)), vars(module))
        return module

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level:
            name = ".".join(filter(None, [*Path(globals["__file__"]).relative_to(self._folder).parts[:-level], name]))
        if name.partition(".")[0] not in self._tops or not (module := self._helper(name)):
            return builtins.__import__(name, globals, locals, fromlist)
        for member in fromlist or ():
            self._helper(f"{name}.{member}")
        return module if fromlist else self._helper(name.partition(".")[0])

    def _helper(self, name: str) -> ModuleType | None:
        (parent, _, last), stem = name.rpartition("."), name.replace(".", "/")
        package = self._helper(parent) if parent else sys.modules[self._name]
        is_folder = any(path.startswith(f"{stem}/") and path.endswith(".py") for path in self._helpers)
        file = f"{stem}/__init__.py" if is_folder else f"{stem}.py"
        if f"{self._name}.{name}" not in sys.modules and (is_folder or file in self._helpers):
            setattr(package, last, self.run(file, self._helpers.get(file, "")))
        return sys.modules.get(f"{self._name}.{name}")


@functools.cache
def _compiled(source: str, path: str) -> CodeType:
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)  # For tracebacks.
    return compile(source, path, "exec", dont_inherit=True)


class _Making(TorchFunctionMode):
    """Sends what is put on some GPU to `device`, and skips drawing large weights, which are replaced at once."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if name.endswith(("uniform_", "normal_")) and isinstance(first, nn.Parameter) and first.numel() > 2**20:
            return first
        if func is Tensor.cuda:
            return args[0].to(self._device)
        args = map(self._moved, args) if name in ("to", "_parse_to") else args
        return func(*args, **kwargs | ({"device": self._moved(kwargs["device"])} if "device" in kwargs else {}))

    def _moved(self, value: Any) -> Any:
        return self._device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


@contextlib.contextmanager
def as_judged(device: torch.device) -> Iterator[None]:
    """Random numbers come from seed 0. Generators, the environment and PyTorch's settings are put back afterwards."""
    with contextlib.ExitStack() as stack:
        settings: list[tuple[Any, Any]] = [
            (random.getstate, random.setstate),
            (torch.get_default_dtype, torch.set_default_dtype),
            (torch.get_num_threads, torch.set_num_threads),
            (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
            (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
            *(
                (functools.partial(getattr, cudnn, name), functools.partial(setattr, cudnn, name))
                for cudnn in [torch.backends.cudnn]
                for name in ("allow_tf32", "benchmark", "deterministic", "enabled")
            ),
        ]
        for read, write in settings:
            with contextlib.suppress(RuntimeError):  # TF32 switches that were set the new way can't be read this way.
                stack.callback(_put_back, read, write, read())
        stack.callback(_put_back, lambda: dict(os.environ), _set_environment, dict(os.environ))
        # Seeding a GPU that has not started is queued, and could not be undone.
        stack.enter_context(mock.patch.multiple(torch.cuda, manual_seed=id, manual_seed_all=id))
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(0)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(0)
        torch.default_generator.manual_seed(0)
        with torch.inference_mode(False), torch.no_grad(), _Making(device):
            yield


def _put_back(read: Any, write: Any, before: Any) -> None:
    with contextlib.suppress(RuntimeError):
        if read() != before:
            write(before)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
