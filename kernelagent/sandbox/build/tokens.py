"""Reads CUDA C++ as tokens, and edits it without moving any line."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

_TOKEN = re.compile(
    r"""(?P<newline>\n)
      | (?P<space>[ \t\r\f\v]+ | \\\r?\n | //(?:\\\r?\n|[^\n])* | /\*.*?\*/)
      | (?:u8|[uUL])?R"(?P<mark>[^\s()\\]{0,16})\(.*?\)(?P=mark)"
      | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])+'
      | (?P<unclosed>/\*|["'])
      | \.?\d(?:[eEpP][+-]|'?[\w.])* | \w+ | :: | -> | \#\# | .""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_CONDITIONAL = re.compile(r"#\s*if")


class Unsupported(Exception):
    """The fast path can't be sure of doing what stock `load_inline` does."""


class Malformed(Exception):
    """No compiler would take this text."""

    def __init__(self, text: str, line: int) -> None:
        super().__init__(text)
        self.line = line


@dataclass(frozen=True)
class Token:
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass
class Directive:
    tokens: list[Token]
    position: int
    """The index of the next token of code."""

    @property
    def kind(self) -> str:
        return self.tokens[1].text if len(self.tokens) > 1 else ""


class Source:
    """Code, with its brackets paired, and apart from it the preprocessor's lines."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.code: list[Token] = []
        self.directives: list[Directive] = []
        for line in self._lines():
            if line[0].text == "#":
                self.directives.append(Directive(line, len(self.code)))
            else:
                self.code += line
        self.macros = [line.tokens[2:] for line in self.directives if line.kind == "define" and line.tokens[2:]]
        """Each from its name on."""
        if any(isinstance(pair_brackets(macro), Token) for macro in self.macros):
            raise Unsupported("a macro has unpaired brackets")
        partners = pair_brackets(self.code)
        if isinstance(partners, Token):
            raise self._broken(f"this '{partners.text}' has no matching bracket", partners.start)
        self.partner = partners
        self._check_branches()

    def _lines(self) -> Iterator[list[Token]]:
        line: list[Token] = []
        for match in _TOKEN.finditer(self.text + "\n"):
            if match["unclosed"]:
                if line and line[0].text == "#":
                    raise Unsupported("a directive has an unclosed quote")
                raise self._broken(f"this {match[0]} is never closed", match.start())
            if match["newline"]:
                if line:
                    yield line
                line = []
            elif not match["space"]:
                line.append(Token(match[0], match.start()))
        if line:
            raise Unsupported("the text ends in a backslash")

    def _broken(self, text: str, offset: int) -> Exception:
        # A skipped branch or a macro's argument may hold anything, and a digraph is a bracket in disguise.
        if _CONDITIONAL.search(self.text) or re.search(r"<%|%>|<:[^:]|\w\\\n\w|#define.*[^#]#[^#]", self.text):
            return Unsupported(text)
        return Malformed(text, self.text.count("\n", 0, offset) + 1)

    def _check_branches(self) -> None:
        """All branches are read as if all were taken, which is only sound if each closes what it opens."""
        starts: list[int] = []
        for line in self.directives:
            ends = line.kind.startswith(("el", "endif"))
            if ends and (not starts or isinstance(pair_brackets(self.code[starts.pop() : line.position]), Token)):
                raise Unsupported("a conditional branch has unpaired brackets")
            if line.kind.startswith(("if", "el")):
                starts.append(line.position)


def pair_brackets(tokens: list[Token]) -> dict[int, int] | Token:
    """The index of each bracket's partner, or else a bracket that has none."""
    partner: dict[int, int] = {}
    stack: list[int] = []
    for index, token in enumerate(tokens):
        if token.text in _CLOSERS:
            stack.append(index)
        elif token.text in (")", "]", "}"):
            if not stack:
                return token
            opener = stack.pop()
            if _CLOSERS[tokens[opener].text] != token.text:
                return tokens[opener] if token.text == "}" else token
            partner[opener], partner[index] = index, opener
    return tokens[stack[-1]] if stack else partner


def spell(tokens: list[Token]) -> str:
    """The tokens on one line, without comments."""
    gaps = ["", *(" " * (left.end < right.start) for left, right in pairwise(tokens))]
    return "".join(gap + token.text for gap, token in zip(gaps, tokens, strict=False))


class Draft:
    """A source with some tokens changed."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._changes: dict[Token, str] = {}

    def replace(self, token: Token, text: str) -> None:
        self._changes[token] = text

    def surround(self, token: Token, before: str = "", after: str = "") -> None:
        self._changes[token] = before + self._changes.get(token, token.text) + after

    def erase(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            self._changes[token] = re.sub(r"[^\n]", " ", token.text)

    def erase_code(self, start: int, stop: int) -> None:
        """A pragma goes with its statement. Other directives stay, since they reach beyond their block."""
        self.erase(self._source.code[start:stop])
        for line in self._source.directives:
            if start < line.position < stop and line.kind == "pragma":
                self.erase(line.tokens)

    def __str__(self) -> str:
        parts, done = [], 0
        for token in sorted(self._changes, key=lambda token: token.start):
            parts += [self._source.text[done : token.start], self._changes[token]]
            done = token.end
        return "".join(parts) + self._source.text[done:]
