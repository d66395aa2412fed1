"""Tells whether two candidates are the same code."""

import ast
import functools
import hashlib
import re
import warnings

# Literals are matched so that what looks like a comment within one is passed over.
_LITERAL_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])'|//[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL)
_STATEMENT_END = re.compile(r";[ \t]*(?://.*|/\*.*)?\n")


@functools.lru_cache(maxsize=4096)
def fingerprint(code: str) -> str:
    """Equal for files that differ only in comments, blank lines and layout, in their Python or their C++."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and _STATEMENT_END.search(node.value):
                node.value = _bare_cpp(node.value)
        essence = ast.dump(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        essence = "\n".join(line for line in code.split("\n") if line.strip()[:1] not in ("", "#"))
    return hashlib.sha256(essence.encode(errors="replace")).hexdigest()


def _bare_cpp(text: str) -> str:
    def without_comment(found: re.Match[str]) -> str:
        # One that runs to the end may go on in the next piece of an f-string.
        return " " if found[0].startswith("/") and found.end() < len(found.string) else found[0]

    *lines, rest = _LITERAL_OR_COMMENT.sub(without_comment, text.replace("\\\n", "")).split("\n")
    first, *others = [line.rstrip() for line in lines] or [""]
    # The ends are kept, since the text may be joined to another.
    return "\n".join([first, *filter(None, map(str.strip, others)), rest])
