"""Notes the files and variables that this process reads, so that a confined one can be given just those."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors

from kernelagent.sandbox.isolation.confinement.packages import is_installation

_SECRET_FILES = re.compile(r"\.env.*|.*\.env|\.netrc|\.git-credentials|credentials|token|stored_tokens|id_\w+|.*\.pem")
_SECRET_VARIABLES = re.compile(r"KEY|TOKEN(?!IZER)|SECRET|PASSW|AUTH|CREDENTIAL", re.IGNORECASE)
_NEVER = ("/proc", "/sys", "/dev")


class Needs:
    def __init__(self) -> None:
        self._files: set[Any] = set()
        self._listed: set[Any] = set()
        self._variables: set[Any] = set()
        sys.addaudithook(self._audit)
        # Libraries in other languages raise no audit event. Python has usually asked whether their file exists.
        os.stat = _noting(os.stat, self._note_file)
        safetensors.safe_open = _noting(safetensors.safe_open, self._note_file)  # type: ignore[misc]
        environment: Any = type(os.environ)
        environment.__getitem__ = _noting(environment.__getitem__, self._variables.add, 1)

    def files(self) -> list[Path]:
        modules = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        mapped = re.findall(r" (/.*)", Path("/proc/self/maps").read_text())
        found = _outside_python({*self._files, *mapped, *(name for name in modules if isinstance(name, str))})
        return [path for path in found if os.path.isfile(path) and not _SECRET_FILES.fullmatch(path.name)]  # noqa: PTH113

    def listed(self) -> list[Path]:
        return [path for path in _outside_python(set(self._listed)) if path.is_dir()]

    def variables(self) -> list[str]:
        """Not those that may hold a secret, as a URL can."""
        names = sorted(self._variables & os.environ.keys())
        return [name for name in names if not (_SECRET_VARIABLES.search(name) or "://" in os.environ[name])]

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._note_file(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            with suppress(TypeError):
                self._listed.add(os.path.abspath(os.fsdecode(arguments[0] or ".")))  # noqa: PTH100

    def _note_file(self, name: Any) -> None:
        with suppress(TypeError):  # A descriptor.
            self._files.add(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100


def _noting(function: Any, note: Callable[[Any], None], place: int = 0) -> Any:
    def noted(*args: Any, **kwargs: Any) -> Any:
        note(args[place] if args[place:] else next(iter(kwargs.values())))
        return function(*args, **kwargs)

    return noted


def _outside_python(names: set[str]) -> list[Path]:
    installed = tuple(f"{entry}/" for entry in sys.path if is_installation(Path(entry)))
    return [Path(name) for name in sorted(names) if not f"{name}/".startswith(installed + _NEVER) and "\0" not in name]
