"""Finds the tasks under some folders, without running them."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from pydantic import BaseModel, ValidationError

from kernelagent.errors import UsageError
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import without_folders
from kernelagent.tasks.files import read_source, read_task
from kernelagent.tasks.problems.reading import DEFINITION, has_workloads

_NEEDED = {"Model", "get_inputs"}
_FOREIGN = ({"run.json", "task"}, {"batch.json", "sources"}, {"pyvenv.cfg"})
"""What a run, a batch and a virtual environment hold."""


class Found(BaseModel):
    name: str
    """Its path from the folder that was given, that folder's own name included: `level1/19_ReLU.py`."""
    task: Task | None = None
    error: str | None = None
    """Why there is no `task`."""
    time_ms: float | None = None
    """What a whole workload spends in its calls under the best baseline. Such tasks share one budget of replies."""


def find_tasks(places: Sequence[Path], include: Sequence[str] = (), exclude: Sequence[str] = ()) -> list[Found]:
    """Place by place, each in natural order. A file that may be a task and cannot be read is among them."""
    files = _files(places)
    read = {path: each for path, name in files.items() if (each := _read(path, name))}
    helpers = {path.parent / helper for path, each in read.items() if each.task for helper in each.task.helpers}
    tasks = [each for path, each in read.items() if path not in helpers or (each.task and _is_whole(each.task.source))]
    where = ", ".join(map(str, places))
    if not tasks:
        raise UsageError(
            f"There is no task under {where}. A task is a .py file that defines Model and get_inputs, "
            f"or a {DEFINITION} with its workloads."
        )
    chosen = [
        each for each in tasks if (not include or matches(each.name, include)) and not matches(each.name, exclude)
    ]
    if not chosen:
        raise UsageError(
            f"--include and --exclude leave none of the tasks under {where}, which have names like {tasks[0].name}."
        )
    return chosen


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a shell pattern fits whole parts of the name: a folder, the file, or a path. `.py` may be left out."""
    spellings = (f"/{name}/", f"/{bare_name(name)}/", f"/{bare_name(split_sample(name)[0])}/")
    return any(fnmatchcase(spelling, f"*/{pattern.strip('/')}/*") for pattern in patterns for spelling in spellings)


def split_sample(name: str) -> tuple[str, int | None]:
    """With `--samples`, the second search of `a/b.py` is named `a/b.py#2`."""
    match = re.fullmatch(r"(.+)#([0-9]{1,9})", name)
    return (match[1], int(match[2])) if match else (name, None)


def bare_name(name: str) -> str:
    """`a/b` for `a/b.py`, and `a/b#2` for its second sample."""
    return re.sub(r"\.py(#[0-9]+)?$", r"\1", name)


def natural_order(name: str) -> tuple[list[int | str], str]:
    """Puts `2.txt` before `10.txt`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _files(places: Sequence[Path]) -> dict[Path, str]:
    """Each file once, with its name. A problem has that of its folder or its definition."""
    for place in places:
        if not place.exists():
            raise UsageError(f"There is no folder {place}.")
    absolute = [Path(os.path.abspath(place)) for place in places]  # noqa: PTH100, as a link keeps its own name.
    roots = [place if place.is_dir() else place.parent for place in absolute]
    files: dict[Path, str] = {}
    for place, root in zip(absolute, roots, strict=True):
        label = _label(root, roots)
        for file in _walk(place) if place == root else [place]:
            name = (label / file.relative_to(root)).as_posix().encode(errors="replace").decode()
            files.setdefault(
                file.parent.resolve() / file.name, name.removesuffix(f"/{DEFINITION}").removesuffix(".json")
            )
    return files


def _label(root: Path, roots: list[Path]) -> Path:
    """The fewest last parts of the path that tell it from the others."""
    for count in range(1, len(root.parts)):
        if all(other == root or other.parts[-count:] != root.parts[-count:] for other in roots):
            return Path(*root.parts[-count:])
    return Path(*root.parts[1:])


def _walk(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, inner, names in os.walk(root, onerror=_unreadable, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or (Path(folder) != root and any(marks <= {*names, *inner} for marks in _FOREIGN)):
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted((name for name in inner if not name.startswith(".")), key=natural_order)
        files = (Path(folder, name) for name in sorted(names, key=natural_order) if not name.startswith("."))
        yield from (file for file in files if (file.suffix == ".py" or has_workloads(file)) and file.is_file())


def _unreadable(error: OSError) -> NoReturn:
    raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")


def _read(path: Path, name: str) -> Found | None:
    """None for a helper, a script or a candidate."""
    try:
        if path.suffix == ".json":
            return Found(name=name, task=read_task(path))
        source = read_source(path)
        defined = _defined(source)
        if defined is None or (defined & _NEEDED and "ModelNew" not in defined):
            return Found(name=name, task=read_task(path))
        if "ModelNew" in defined or not (_defined(source, imports=True) or set()) >= _NEEDED:
            return None
        # It only imports the two. If they come from a whole task, it is a script that uses that task.
        task = read_task(path)
        return None if any(map(_is_whole, task.helpers.values())) else Found(name=name, task=task)
    except (UsageError, ValidationError) as error:
        # The message is stored with the batch, which holds no path of this machine.
        message = without_folders(str(error).replace(f"{path.parent}/", ""))
        return Found(name=name, error=message.encode(errors="replace").decode())


def _is_whole(source: str) -> bool:
    return (_defined(source) or set()) >= _NEEDED


def _defined(source: str, *, imports: bool = False) -> set[str] | None:
    """The names that the module gives to its classes, functions and variables. None if it does not parse."""
    try:
        waiting: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, RecursionError, MemoryError):
        return None
    names = set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias) and imports:
            names.add(node.asname or node.name)
        else:
            waiting += ast.iter_child_nodes(node)
    return names
