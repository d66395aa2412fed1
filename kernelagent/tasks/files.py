"""Reads task and candidate files, without running them."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from kernelagent.errors import TaskError, UsageError
from kernelagent.tasks.task import Task

MAX_SOURCE_BYTES = 1 << 20
MAX_HELPERS = 200


def read_source(path: Path) -> str:
    """A Python file's text, decoded as Python would: a BOM, a coding line and CRLF are all fine."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_SOURCE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_SOURCE_BYTES >> 20} MiB, the limit for a source file.")
    if b"\0" in data:
        raise UsageError(f"{path} is not Python source: it is binary or UTF-16. Save it as UTF-8.")
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeDecodeError, LookupError) as error:
        raise UsageError(f"Cannot decode {path}: {error}. Save it as UTF-8.") from None


def read_task(path: Path) -> Task:
    """The task at `path`, with every module beside it that it imports, directly or not."""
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
    helpers = {file.relative_to(path.parent).as_posix(): text for file, text in sorted(sources.items())}
    return Task(filename=path.name, source=source, helpers=helpers)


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
        yield from (file for file in (folder / f"{part}.py", folder / part / "__init__.py") if file.is_file())
        folder /= part
