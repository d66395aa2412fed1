"""Finds the reasoning and the fenced blocks in a reply. Every function takes time linear in the text."""

import re
from dataclasses import dataclass, field

_REASONING_ENDS = re.compile(r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_REASONING_STARTS = re.compile(r"^[ \t]*(?:<(?:think|thinking|thought|reasoning)>|\[THINK\])", re.MULTILINE)
_FENCE = re.compile(r"(`{3,}+|~{3,}+)([^`]*+)")
_FENCE_AFTER_PROSE = re.compile(r"(?<!`)(`{3,}+)(python3?|py)\Z", re.IGNORECASE)
_QUOTES = ("`", '"', "'")


@dataclass
class Block:
    fence: str
    language: str
    indent: int
    start: int
    """The number of its opening line, from 0."""
    lines: list[str] = field(default_factory=list)
    closed: bool = False

    @property
    def code(self) -> str:
        """The text, less the indentation of its first line, as in a list item."""
        margin = next((_indent(line) for line in self.lines if line.strip()), 0)
        return "\n".join(line[min(margin, _indent(line)) :] for line in self.lines).strip("\n") + "\n"


class _Fences:
    """Follows a text line by line."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.open: Block | None = None

    def read(self, line: str, number: int) -> None:
        block, bare = self.open, line.strip()
        fence = _FENCE.fullmatch(bare)
        if block is None:
            if fence := fence or _FENCE_AFTER_PROSE.search(bare):
                self._start(fence, line, number)
        elif fence and fence[1].startswith(block.fence) and _indent(line) < block.indent + 4:
            self.open = None
            block.closed = not fence[2]
            if fence[2]:  # The model gave that block up and began another.
                self._start(fence, line, number)
        elif not fence and bare.endswith(block.fence) and line.count(block.fence) == 1 and not _in_comment(line):
            block.lines.append(line.rstrip().removesuffix(block.fence))
            block.closed, self.open = True, None
        else:
            block.lines.append(line)

    def _start(self, fence: re.Match[str], line: str, number: int) -> None:
        self.open = Block(fence[1], fence[2].strip().lower(), _indent(line), number)
        self.blocks.append(self.open)


def fenced_blocks(text: str) -> list[Block]:
    fences = _Fences()
    for number, line in enumerate(text.split("\n")):
        fences.read(line, number)
    return fences.blocks


def after_reasoning(text: str) -> str | None:
    """What follows the last tag that ends reasoning; None if there is no such tag. An opening tag is not needed."""
    fences, offset, answer_start = _Fences(), 0, None
    for number, line in enumerate(text.split("\n")):
        end = _end_of_reasoning(line, in_block=fences.open is not None)
        if end is not None:
            # Reasoning leaves fences open, and they must not swallow the answer.
            fences, answer_start = _Fences(), offset + end
        fences.read(line[end:], number)
        offset += len(line) + 1
    return None if answer_start is None else text[answer_start:]


def before_open_reasoning(text: str) -> str | None:
    """What precedes reasoning that began and never ended; None if there is none."""
    start = _REASONING_STARTS.search(text)
    return text[: start.start()] if start else None


def _end_of_reasoning(line: str, *, in_block: bool) -> int | None:
    """A tag in quotes, or in a comment or string of some code, is only being talked about."""
    tags = list(_REASONING_ENDS.finditer(line))
    if not tags:
        return None
    before, after = line[: tags[-1].start()], line[tags[-1].end() :]
    if before.endswith(_QUOTES) and after.startswith(before[-1]) and not after.startswith("```"):
        return None
    if in_block and (_in_comment(before) or any(quote in before and quote in after for quote in _QUOTES[1:])):
        return None
    return tags[-1].end()


def _in_comment(line: str) -> bool:
    return "#" in line or "//" in line


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))
