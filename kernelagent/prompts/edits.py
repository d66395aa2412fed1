"""Applies a reply's edits to the candidate that it was shown, so that one kernel can change and the rest stay."""

import re
from typing import NamedTuple

_MARK = re.compile(r"^[ \t]*+(?:(<{7}) SEARCH|(={7})|(>{7}) REPLACE)[ \t]*+$", re.MULTILINE)
_MAX_EDITS = 200


class BadEdit(Exception):
    """The text is written for the model."""


class Edit(NamedTuple):
    old: list[str]
    new: list[str]


def end_of_edits(text: str) -> int | None:
    """Where the last mark ends; None if no edit begins in the text."""
    marks = list(_MARK.finditer(text))
    return marks[-1].end() if any(mark[1] for mark in marks) else None


def edited(code: str, text: str) -> str:
    lines = code.split("\n")
    for number, edit in enumerate(_edits_in(text), 1):
        try:
            lines = _applied(lines, edit)
        except BadEdit as error:
            raise BadEdit(f"The SEARCH of edit {number} {error}") from None
    return "\n".join(lines)


def _edits_in(text: str) -> list[Edit]:
    marks = list(_MARK.finditer(text))
    edits: list[Edit] = []
    for index in (index for index, mark in enumerate(marks) if mark[1]):
        if [mark.lastindex for mark in marks[index : index + 3]] != [1, 2, 3]:
            raise BadEdit(f"Edit {len(edits) + 1} lacks its `=======` or its `>>>>>>> REPLACE`.")
        start, middle, end = marks[index : index + 3]
        parts = text[start.end() : middle.start()], text[middle.end() : end.start()]
        edits.append(Edit(*(part.split("\n")[1:-1] for part in parts)))
    if len(edits) > _MAX_EDITS:
        raise BadEdit(f"There are more than {_MAX_EDITS} edits.")
    return edits


def _applied(lines: list[str], edit: Edit) -> list[str]:
    gap = next((index for index, line in enumerate(edit.old) if line.strip() == "..."), len(edit.old))
    head, tail = edit.old[:gap], edit.old[gap + 1 :]
    if not "".join(head).strip() or (gap < len(edit.old) and not tail):
        raise BadEdit("is empty, or has `...` at one end.")
    starts, text, old = _places(lines, head), "\n".join(lines), "\n".join(edit.old)
    if not starts and text.count(old) == 1:  # It quotes part of a line.
        return text.replace(old, "\n".join(edit.new)).split("\n")
    if len(starts) != 1:
        raise BadEdit(f"begins with lines that are in the file {len(starts)} times, not once: `{head[0][:120]}`.")
    end = starts[0] + len(head)
    if tail:
        if not (ends := _places(lines[end:], tail)):
            raise BadEdit(f"ends with lines that do not follow its first ones: `{tail[0][:120]}`.")
        end += ends[0] + len(tail)
    return [*lines[: starts[0]], *edit.new, *lines[end:]]


def _places(lines: list[str], wanted: list[str]) -> list[int]:
    """Indentation counts, since it is what tells a function's last brace from those inside it."""
    lines, wanted = ([line.rstrip() for line in each] for each in (lines, wanted))
    return [at for at, line in enumerate(lines) if line == wanted[0] and lines[at : at + len(wanted)] == wanted]
