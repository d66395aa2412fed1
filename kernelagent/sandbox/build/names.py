"""Which names a C++ text may declare outside functions and classes. It errs towards too many."""

import re
from dataclasses import dataclass

_MACRO = re.compile(r"#[ \t]*define[ \t]+(\w+)")
_NOISE = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|#.*""")
_NAMESPACE = re.compile(r"(?<!inline )\bnamespace\s+\w[^;]*$")
_SEE_THROUGH = re.compile(r"\bnamespace\b[^;]*$|\bextern\s*$|\benum\b[^;]*$")
_PARENTHESES = re.compile(r"\((?:\s*\*\s*(\w+)\s*|[^()]*)\)")
_QUALIFIED = re.compile(r"(\busing\b[^;]*)|\b(?:torch|at)::\w+")
"""`torch::Tensor` declares no `Tensor`, unless it follows `using`."""


@dataclass
class Names:
    unqualified: set[str]
    """Macros, and names at global scope."""
    anywhere: set[str]
    """Those, and the names in every namespace."""


def declared_in(text: str) -> Names:
    """`text` has no comments. It may be 15 MB long, so only its braces are visited one by one."""
    macros = set(_MACRO.findall(text))
    pieces = re.split(r"([{}])", _NOISE.sub(" ", text))
    outer, inner = list[str](), list[str]()
    scopes: list[list[str] | None] = [outer]
    for piece, brace in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        if (scope := scopes[-1]) is not None:
            scope.append(piece)
        if brace == "{":
            head = piece.rpartition(";")[2]
            opens = scope is not None and _SEE_THROUGH.search(head)
            scopes.append((inner if _NAMESPACE.search(head) else scope) if opens else None)
        elif brace == "}" and len(scopes) > 1:
            scopes.pop()
    unqualified = macros | _words([_QUALIFIED.sub(r"\1", piece) for piece in outer])
    return Names(unqualified, unqualified | _words(inner))


def _words(pieces: list[str]) -> set[str]:
    """Without parameters, but with the name in `void (*name)(int)`."""
    text, count = " ".join(pieces), 1
    while count:
        text, count = _PARENTHESES.subn(r" \1 ", text)
    return set(re.findall(r"(?<![\w.])\w+", text))
