"""Reads task and candidate files, without running them."""

import ast
import importlib.util
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kernelagent.errors import TaskError, UsageError
from kernelagent.schema.task import Task
from kernelagent.tasks.problems.reading import is_problem, read_problem

MAX_SOURCE_BYTES = 1 << 20
MAX_HELPERS = 200
DATA_SUFFIXES = (".json", ".yaml", ".yml", ".toml")


def read_source(path: Path) -> str:
    """A Python file's text, decoded as Python would: a BOM, a coding line and CRLF are all fine."""
    data = _read_bytes(path)
    if b"\0" in data:
        raise UsageError(f"{path} is not Python source: it is binary or UTF-16. Save it as UTF-8.")
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeDecodeError, LookupError) as error:
        raise UsageError(f"Cannot decode {path}: {error}. Save it as UTF-8.") from None


def read_task(path: Path) -> Task:
    """The task at `path`, with the modules beside it that it imports, directly or not, and the data that it names."""
    if is_problem(path):
        return read_problem(path)
    source, helpers = read_source(path), _helpers(path)
    if path.is_symlink():  # Python looks beside the file that the link leads to.
        helpers = _helpers(path.resolve()) | helpers
    return Task(filename=path.name, source=source, helpers=helpers)


def _helpers(path: Path) -> dict[str, str]:
    sources: dict[Path, str] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if file in sources:
            continue
        if len(sources) > MAX_HELPERS:
            raise TaskError(f"{path} imports more than {MAX_HELPERS} files beside it. Install them as a package.")
        sources[file] = read_source(file)
        waiting += _imported_files(_parse(sources[file], file), file, path.parent)
    source = sources.pop(path)
    sources |= {file: _read_data(file) for file in _named_data(_parse(source, path), path.parent)}
    return {file.relative_to(path.parent).as_posix(): text for file, text in sorted(sources.items())}


def imported_modules(task: Task) -> set[str]:
    """The modules that its files import from elsewhere, by their full names."""
    found: set[str] = set()
    for source in (task.source, *(text for name, text in task.helpers.items() if name.endswith(".py"))):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # Running it will tell the user.
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import):
                    found |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    found.add(node.module)
    beside = {name.removesuffix("/__init__.py").removesuffix(".py") for name in task.helpers}
    return {name for name in found if name.partition(".")[0] not in beside}


def _named_data(tree: ast.Module, root: Path) -> Iterator[Path]:
    """Only what the task's own file names: it is stored and shown to the LLM, and a helper may name credentials."""
    statements = [each for each in tree.body if not (isinstance(each, ast.If) and "__name__" in ast.dump(each.test))]
    for node in (node for statement in statements for node in ast.walk(statement)):
        name = Path(_spelt_path(node) or ".")
        with suppress(OSError, ValueError):  # Not every string can be a path, and a link may lead out of the folder.
            file = root / name
            if _is_data(name) and file.is_file() and _is_data(file.resolve().relative_to(root.resolve())):
                yield file


def _is_data(name: Path) -> bool:
    return name.suffix in DATA_SUFFIXES and not name.is_absolute() and all(part[0] != "." for part in name.parts)


def _spelt_path(node: ast.AST) -> str:
    """`configs/a.json` for that string, and for `anything / "configs" / "a.json"`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and (last := _spelt_path(node.right)):
        return str(Path(_spelt_path(node.left), last))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _read_data(path: Path) -> str:
    data = _read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"Cannot decode {path}: {error}. Save it as UTF-8.") from None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_SOURCE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_SOURCE_BYTES >> 20} MiB, the limit for a source file.")
    return data


def _parse(source: str, path: Path) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError as error:
        raise TaskError(f"{path}, line {error.lineno}: {error.msg}.") from None
    except (RecursionError, MemoryError):
        raise TaskError(f"{path} is nested too deeply for Python to parse.") from None


def _imported_files(tree: ast.Module, importer: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, root)
        elif isinstance(node, ast.ImportFrom) and node.level < len(importer.relative_to(root).parts):
            folder = importer.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _files_of(f"{node.module or ''}.{alias.name}", folder)


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    for part in filter(None, module.split(".")):
        for file in (folder / part, folder / f"{part}.py", folder / part / "__init__.py"):
            if file.is_symlink() and not file.exists():
                raise TaskError(f"{file} is a link to {file.readlink().name}, which does not exist.")
            if file.suffix == ".py" and file.is_file():
                yield _require_python(file)
        folder /= part


def _require_python(helper: Path) -> Path:
    """A file of keys, such as `.env`, parses as Python too."""
    if (target := helper.resolve()).suffix != ".py":
        raise TaskError(
            f"{helper} is a link to {target.name}, which is no .py file. A task's helpers are stored with the run and "
            "shown to the LLM. If that is meant, put a copy in place of the link."
        )
    return helper
