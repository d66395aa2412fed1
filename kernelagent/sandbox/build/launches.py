"""Rewrites `kernel<<<grid, block>>>(arguments)` as nvcc does, so that g++ can compile it."""

from collections.abc import Iterator

from kernelagent.sandbox.build.tokens import Draft, Token, Unsupported, pair_brackets, spell

_STATEMENT_ENDS = (";", "{", "}", ")", "(", ",", ":", "else", "do", "return")


def rewrite(draft: Draft, tokens: list[Token], *, in_macro: bool = False) -> Iterator[Token]:
    """Yields the name of each kernel launched."""
    texts = [token.text for token in tokens]
    partner = pair_brackets(tokens)
    assert isinstance(partner, dict)
    for opening in (index for index in range(len(texts)) if texts[index : index + 3] == ["<"] * 3):
        closing = _closing(texts, partner, opening + 3)
        name = _name(texts, partner, opening - 1)
        start = _qualified(texts, name)
        if start and texts[start - 1] not in _STATEMENT_ENDS and not (in_macro and start == 1):
            raise Unsupported("a launch is part of an expression")
        draft.erase([*tokens[start : opening + 3], *tokens[closing : closing + 3]])
        draft.replace(tokens[opening], "(__cudaPushCallConfiguration(")
        draft.replace(tokens[closing], f") ? (void)0 : {spell(tokens[start:opening])}")
        draft.surround(tokens[partner[closing + 3]], after=")")
        yield tokens[name]


def _closing(texts: list[str], partner: dict[int, int], index: int) -> int:
    while index < len(texts) and texts[index] not in (";", ")", "]", "}") and texts[index : index + 3] != ["<"] * 3:
        if texts[index : index + 4] == [">", ">", ">", "("]:
            after = texts[partner[index + 3] + 1 :][:3]
            if after[:1] not in ([","], [">"]):
                return index
        index = max(index, partner.get(index, index)) + 1
    raise Unsupported("a launch has no end")


def _name(texts: list[str], partner: dict[int, int], index: int) -> int:
    """Walks back over template arguments."""
    depth = 0
    while index >= 0 and (depth or texts[index] == ">") and texts[index] not in (";", "(", "[", "{"):
        depth += {">": 1, "<": -1}.get(texts[index], 0)
        index = min(index, partner.get(index, index)) - 1
    if index < 0 or not texts[index].isidentifier() or texts[index] == "operator":
        raise Unsupported("a launch does not name its kernel")
    return index


def _qualified(texts: list[str], index: int) -> int:
    while index >= 2 and texts[index - 1] in ("::", "##") and texts[index - 2].isidentifier():
        if texts[index - 2] in _STATEMENT_ENDS:
            break
        index -= 2
    return index - 1 if index and texts[index - 1] == "::" else index
