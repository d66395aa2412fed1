"""The code of packages that lie outside the Python installation, without the rest of the projects that hold them."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_CODE = (".py", ".so")
_PROJECT = {"pyproject.toml", "setup.py", "setup.cfg", ".git"}
_FOREIGN = {"pyvenv.cfg", "run.json", "batch.json"}
_MAX_DEPTH = 12
_MAX_SCANNED = 2000
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)


def is_installation(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages")


def on_path(folder: Path, imported: Iterable[str]) -> Iterator[Path]:
    """For an editable project or a PYTHONPATH entry. Any folder could be a namespace package: `imported` says which."""
    for entry in _entries(folder):
        path = Path(entry)
        if entry.name.endswith((*_CODE, ".libs", ".dist-info")):
            yield path
        elif _is_package(path) or (entry.name in imported and entry.is_dir()):
            yield from _readable(path)


def code_at(place: Path) -> list[Path]:
    """For a place that `redirected` gives. setuptools names a lone module without its suffix."""
    return _readable(place) if place.is_dir() else [place, place.with_suffix(".py")]


def imported_in_turn(names: Iterable[str]) -> set[str]:
    """These top-level packages, and what those of them that lie outside the installation import."""
    found = set(names)
    folders = [Path(entry) for entry in sys.path if not is_installation(Path(entry))]
    folders += [place.parent for place in redirected()]
    waiting, room = list(found - sys.stdlib_module_names), _MAX_SCANNED
    for name in waiting:
        for file in (file for folder in folders for file in _modules(folder / name)):
            if (room := room - 1) < 0:
                return found
            with suppress(OSError):
                new = {match.decode() for match in _IMPORT.findall(file.read_bytes())} - found
                found |= new
                waiting += new - sys.stdlib_module_names
    return found


def redirected() -> Iterator[Path]:
    """The editable installs that add an import hook, not a path: setuptools', and those built on `editables`."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            yield from map(Path, getattr(module, "MAPPING", {}).values())
    for finder in sys.meta_path:
        for file in map(Path, getattr(finder, "_redirections", {}).values()):
            yield file.parent if file.name == "__init__.py" else file


def _modules(place: Path) -> Iterator[Path]:
    files = place.rglob("*.py") if os.path.isdir(place) else [place.with_suffix(".py")]  # noqa: PTH112, never raises
    return (file for file in files if os.path.isfile(file))  # noqa: PTH113


def _readable(folder: Path, packaged: bool = False, depth: int = 0) -> list[Path]:
    """A package with its data, but no hidden file. Of a namespace or a project's top folder, only the code."""
    entries = _entries(folder)
    names = {entry.name for entry in entries}
    if (names & _FOREIGN and "__init__.py" not in names) or depth > _MAX_DEPTH:
        return []
    packaged = (packaged or "__init__.py" in names) and not names & _PROJECT
    found = []
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            found += [Path(entry)] if entry.name.endswith(_CODE) or (packaged and not entry.is_symlink()) else []
        elif entry.name == "__pycache__":
            found.append(Path(entry))
        elif entry.name.isidentifier() or packaged:
            found += _readable(Path(entry), packaged and not entry.is_symlink(), depth + 1)
    # One rule for the folder, where it can be, is quicker than one for each file.
    whole = packaged and found == [Path(entry) for entry in entries if not entry.is_symlink()]
    return [folder] if whole else found


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")  # noqa: PTH113, never raises


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
