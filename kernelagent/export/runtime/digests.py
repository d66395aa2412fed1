"""Tells whether code that a task imports has changed since its export."""

import ast
import functools
import hashlib
import inspect
import sys
from types import ModuleType


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def source_digest(lines: list[str], node: ast.stmt) -> str:
    """Blank lines, indentation, and comments on lines of their own do not count."""
    own = [line.strip() for line in lines[node.lineno - 1 : node.end_lineno]]
    return digest([line for line in own if line[:1] not in ("", "#")])


def outdated(sources: dict[str, tuple[str, dict[str, str]]]) -> str | None:
    """What the task imports is not embedded, and may have been edited or upgraded."""
    for name, (known, constants) in sources.items():
        if module := sys.modules.get(max((m for m in list(sys.modules) if name.startswith(f"{m}.")), default="")):
            same_constants = all(repr(vars(module)[k]) == v for k, v in constants.items() if k in vars(module))
            if not (same_constants and known in _digests_in(module, known)):
                return f"the code of {name} has changed since the export was checked (export the run again)"
    return None


def _digests_in(module: ModuleType, known: str) -> set[str]:
    try:
        lines = (source := inspect.getsource(module)).split("\n")
    except (OSError, TypeError):  # Python has no source to compare.
        return {known}
    return {source_digest(lines, x) for x in _definitions(source)}


@functools.lru_cache(maxsize=4)
def _definitions(source: str) -> list[ast.stmt]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef | ast.FunctionDef)]
