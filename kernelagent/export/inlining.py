"""Copies a definition of ours into an export, with all of ours that it uses. Nothing is imported to do so."""

import ast
from collections import defaultdict
from functools import cache
from importlib import resources

_OURS = "kernelagent."


class Inliner:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        """Each comes after those that it uses."""
        self._modules: set[str] = set()
        self._members: dict[str, set[str]] = defaultdict(set)
        self._origins: dict[str, str] = {}

    @property
    def imports(self) -> list[str]:
        members = [f"from {module} import {', '.join(sorted(names))}" for module, names in self._members.items()]
        return sorted(f"import {module}" for module in self._modules) + sorted(members)

    def add(self, module: str, name: str) -> None:
        """Adds what `name` means at the top level of `module`, if it means anything there."""
        lines, statements = _parsed(module)
        for statement in statements:
            if isinstance(statement, ast.Import):
                self._modules |= {each.name for each in statement.names if each.name.partition(".")[0] == name}
            elif isinstance(statement, ast.ImportFrom) and name in (each.name for each in statement.names):
                source = statement.module or ""
                self.add(source, name) if source.startswith(_OURS) else self._members[source].add(name)
            elif name == _defined_name(statement) and self._is_new(module, name):
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name):
                        self.add(module, node.id)
                self.definitions.append(_text(statement, lines))

    def _is_new(self, module: str, name: str) -> bool:
        if name in self._origins:
            assert self._origins[name] == module, f"{module} and {self._origins[name]} both define {name}"
            return False
        self._origins[name] = module
        return True


@cache
def _parsed(module: str) -> tuple[list[str], list[ast.stmt]]:
    path = module.removeprefix(_OURS).replace(".", "/") + ".py"
    source = resources.files("kernelagent").joinpath(path).read_text(encoding="utf-8")
    return source.split("\n"), ast.parse(source).body


def _defined_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def _text(statement: ast.stmt, lines: list[str]) -> str:
    start = statement.lineno - 1
    while start and lines[start - 1].startswith(("#", "@")):
        start -= 1
    return "\n".join(lines[start : statement.end_lineno])
