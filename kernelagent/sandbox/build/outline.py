"""Finds the declarations in a source, and what each is, without parsing what is inside them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from kernelagent.sandbox.build.tokens import Source, Token, Unsupported

_ATTRIBUTES = {"__launch_bounds__", "__cluster_dims__", "__maxnreg__", "__block_size__", "__attribute__"}
_ATTRIBUTES |= {"__align__", "__builtin_align__", "alignas", "decltype", "noexcept", "explicit"}
_CLASSES = {"struct", "class", "union", "enum"}


@dataclass
class Item:
    """Its positions are indices of the source's code."""

    start: int
    stop: int = 0
    kind: Literal["function", "class", "other", "namespace"] = "other"
    """`other` is a variable, an alias or an assertion. A `namespace` is only the keyword of an unnamed one."""
    name: int | None = None
    body: int | None = None
    """The opening brace of a function or a class."""
    specifiers: set[str] = field(default_factory=set)
    """The words before the name, with macros expanded."""
    members: list["Item"] = field(default_factory=list)


class Outline:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._texts = [token.text for token in source.code]
        self._macros: dict[str, set[str]] = {}
        for name, *rest in source.macros:
            self._macros.setdefault(name.text, set()).update(token.text for token in rest)
        self.items = list(self._scope(0, len(source.code)))

    def words(self, tokens: Iterable[Token]) -> set[str]:
        """Every token that these may turn into."""
        found = {token.text for token in tokens}
        pending = found & self._macros.keys()
        while pending:
            new = self._macros[pending.pop()] - found
            found |= new
            pending |= new & self._macros.keys()
        return found

    def words_of(self, item: Item) -> set[str]:
        return self.words(self.source.code[item.start : item.stop])

    def name_of(self, item: Item) -> str:
        return "" if item.name is None else self._texts[item.name]

    def _scope(self, index: int, stop: int, depth: int = 0) -> Iterator[Item]:
        if depth > 20:
            raise Unsupported("scopes nest too deeply")
        while index < stop:
            if self._texts[index] in (";", "public", "protected", "private", ":"):
                index += 1
            elif (brace := self._block(index, stop)) is not None:
                if self._texts[index] == "namespace" and brace == index + 1:
                    yield Item(index, brace, "namespace")
                yield from self._scope(brace + 1, self.source.partner[brace], depth + 1)
                index = self.source.partner[brace] + 1
            else:
                item = self._item(index, stop)
                if item.kind == "class" and item.body is not None and "enum" not in item.specifiers:
                    item.members = list(self._scope(item.body + 1, self.source.partner[item.body], depth + 1))
                yield item
                index = item.stop

    def _block(self, index: int, stop: int) -> int | None:
        """The brace of a namespace or an `extern "C"` block that starts here."""
        first = self._texts[index : index + 3]
        if first == ["extern", '"C"', "{"]:
            return index + 2
        if "namespace" in first[:2] and first[0] in ("namespace", "inline"):
            brace = self._find(index, stop, {"{", ";"})
            return brace if self._texts[brace] == "{" else None
        return None

    def _item(self, start: int, stop: int) -> Item:
        item, first = Item(start), start
        while self._texts[first : first + 2] == ["template", "<"]:
            first = self._past_angles(first + 1, stop)
        end = self._end_of_name(first, stop)
        item.specifiers = self.words(self.source.code[first:end]) | ({"template"} if first > start else set())
        if item.specifiers & {"{", ";"}:
            raise Unsupported("a macro writes declarations")
        if self._texts[end] == "(" and not item.specifiers & {"typedef", "using", "static_assert"}:
            item.kind, item.name = "function", self._name_before(end, first)
            item.body, item.stop = self._body(self.source.partner[end] + 1, stop)
        else:
            item.stop = self._find(end, stop, {";"}) + 1
            item.name = self._name_before(end, first)
            if item.specifiers & _CLASSES and self._texts[end] in ("{", ":"):
                item.kind, item.body = "class", self._find(end, stop, {"{"})
        if any(start < line.position <= end and line.kind != "pragma" for line in self.source.directives):
            raise Unsupported("a directive lies within a declaration")
        return item

    def _end_of_name(self, index: int, stop: int) -> int:
        while True:
            index = self._find(index, stop, {"(", "[", "{", "<", "=", ":", ";", "operator"})
            text = self._texts[index]
            if text == "operator":
                return self._find(index + 2, stop, {"("})
            if text == "<":
                index = self._past_angles(index, stop)
            elif (text == "(" and self._is_attribute(index)) or self._texts[index : index + 2] == ["[", "["]:
                index = self.source.partner[index] + 1
            else:
                return index

    def _is_attribute(self, parenthesis: int) -> bool:
        return bool(self.words(self.source.code[parenthesis - 1 : parenthesis]) & _ATTRIBUTES)

    def _name_before(self, end: int, first: int) -> int | None:
        texts = self._texts[first:end]
        if "operator" in texts or not texts:
            return None
        depth = 0
        for index in reversed(range(first, end)):
            depth += {">": 1, "<": -1}.get(self._texts[index], 0)
            if depth == 0 and self._texts[index] != "<":
                return index if self._texts[index].isidentifier() else None
        return None

    def _body(self, index: int, stop: int) -> tuple[int | None, int]:
        """From the end of a function's parameters: its opening brace, if it has one, and its end."""
        index = self._find(index, stop, {"{", ";", ":", "=", "try", "requires"})
        if self._texts[index] in ("try", "requires"):
            raise Unsupported(f"a function has a `{self._texts[index]}` clause")
        if self._texts[index] == ":":
            # In `a{1}, b(2) {`, only the last brace is the body's.
            while self._texts[(index := self._find(index, stop, {"{"})) - 1] not in (")", "}", "."):
                index = self.source.partner[index] + 1
        if self._texts[index] == "{":
            return index, self.source.partner[index] + 1
        return None, self._find(index, stop, {";"}) + 1

    def _past_angles(self, index: int, stop: int) -> int:
        depth = 0
        while True:
            index = self._find(index, stop, {"<", ">", ";"})
            if self._texts[index] == ";":
                raise Unsupported("a '<' in a declaration is not closed")
            depth += 1 if self._texts[index] == "<" else -1
            index += 1
            if depth == 0:
                return index

    def _find(self, index: int, stop: int, wanted: set[str]) -> int:
        """The next of the wanted tokens that is not within brackets."""
        while index < stop:
            if self._texts[index] in wanted:
                return index
            index = max(index, self.source.partner.get(index, index)) + 1
        raise Unsupported("a declaration does not end")
