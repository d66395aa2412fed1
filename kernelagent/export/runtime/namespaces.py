"""Runs the embedded files as modules that see each other, and that nothing else mistakes for its own."""

import builtins
import importlib.machinery
import linecache
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any


class EmbeddedPackage:
    """An importer for the task's helper modules, which become the modules of one private package."""

    def __init__(self, name: str, helpers: dict[str, str]) -> None:
        self._name = name
        modules = {path: text for path, text in helpers.items() if path.endswith(".py")}
        self._files = {path.removesuffix(".py").replace("/", "."): text for path, text in modules.items()}
        # A task opens its data files by way of `__file__`.
        self._scratch = tempfile.TemporaryDirectory() if helpers != modules else None
        self._folder = Path(self._scratch.name if self._scratch else name)
        for path in helpers.keys() - modules.keys():
            (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / path).write_text(helpers[path], encoding="utf-8")
        self._tops = {module.partition(".")[0] for module in self._files}
        sys.meta_path.insert(0, self)
        importlib.import_module(name)

    def run(self, name: str, source: str) -> ModuleType:
        """A new module each time, so that nothing is left over in its globals."""
        module = sys.modules[f"{self._name}.{name}"] = ModuleType(f"{self._name}.{name}")
        try:
            self._execute(module, name, source)
        except ModuleNotFoundError as error:
            if error.name and error.name.partition(".")[0] not in sys.modules:
                what = f"The {name.strip('_')} in this export needs the package {error.name!r}, which is not installed."
                raise ModuleNotFoundError(f"{what} Install it, or put it on PYTHONPATH.", name=error.name) from error
            raise
        return module

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        package, _, inner = name.partition(".")
        is_folder = not inner or any(module.startswith(f"{inner}.") for module in self._files)
        if package != self._name or not (is_folder or inner in self._files):
            return None
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader, is_package=is_folder)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        inner = module.__name__.partition(".")[2]
        file = inner if inner in self._files and f"{inner}.__init__" not in self._files else f"{inner}.__init__"
        self._execute(module, file.lstrip("."), self._files.get(file, ""))

    def _execute(self, module: ModuleType, file: str, source: str) -> None:
        path = module.__file__ = str(self._folder / f"{file.replace('.', '/')}.py")
        # Tracebacks, Triton and TorchScript look the source up there.
        linecache.cache[path] = (len(source), None, [f"{line}\n" for line in source.split("\n")], path)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or top not in self._tops:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._name}.{top}"]
