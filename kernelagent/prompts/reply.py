"""Reads the candidate out of a reply."""

import ast
import re
import warnings

from pydantic import BaseModel

from kernelagent.prompts.edits import BadEdit, edited, end_of_edits
from kernelagent.prompts.markup import Block, after_reasoning, before_open_reasoning, fenced_blocks
from kernelagent.sandbox.languages import LANGUAGES

MAX_REPLY_CHARACTERS = 1 << 20

# More prose than this around some code, with no tag to tell, may be reasoning around a draft.
_LONG_PROSE = 1500
_DEFINES_MODEL = re.compile(r"^[ \t]*+(?:class[ \t]++ModelNew\b|ModelNew[ \t]*+=(?!=))", re.MULTILINE)
_IMPORTS_TORCH = re.compile(r"^(?:import|from) torch\b", re.MULTILINE)
_BUILDS = re.compile("|".join(language.kernel_pattern for language in LANGUAGES))
_CODE_STARTS = re.compile(r"^(?:import \w|from [\w.]++ import |class \w++[(:]|def \w++\(|\w++ = )", re.MULTILINE)
_SENTENCE = re.compile(r"[A-Z][a-z']*+,? [\w`]")
_LIST_ITEM = re.compile(r"[-*|#]|[0-9]++[.)]")
# Text copied from a web page has these in place of spaces, or between them. Neither Python nor a compiler takes them.
_ODD_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_NO_WIDTH = re.compile("[\u200b\u2060\ufeff]")


class Answer(BaseModel):
    """Has either `code` or a `problem`."""

    text: str
    """The reply without its reasoning."""
    code: str | None = None
    """It may have syntax errors, which are the build's to report."""
    problem: str | None = None
    """Why there is no code, written for the model."""
    cut_off: bool = False
    """There is no code because the reply ended too early."""


def read_reply(text: str, cut_off: bool = False, parent: str | None = None) -> Answer:
    """The answer in a reply, which may be edits to the code of its `parent`.

    `cut_off` is the server's word; without it, the text may still show as much.
    """
    if len(text) > MAX_REPLY_CHARACTERS:
        return Answer(text="", problem=f"The reply is longer than the limit of {MAX_REPLY_CHARACTERS:,} characters.")
    text = _ODD_SPACES.sub(" ", _NO_WIDTH.sub("", text)).replace("\r\n", "\n")
    answer = after_reasoning(text)
    reasoned = answer is not None
    text = (text if answer is None else answer).strip("\n").rstrip()
    if (before := before_open_reasoning(text)) is not None:
        text, cut_off = before.rstrip(), True
    blocks = fenced_blocks(text)
    rest = text[end:] if (end := end_of_edits(text)) else text
    if not reasoned and (cut_off or (len(rest) >= _LONG_PROSE and _is_unfinished_reasoning(text, blocks))):
        return _cut_off("")
    if end and not (_DEFINES_MODEL.search(rest) and _IMPORTS_TORCH.search(rest)):
        return _cut_off(text) if cut_off else _with_edits(text, parent)
    if _ends_inside_the_code(blocks, cut_off):
        return _cut_off(text)
    code = _fenced_code(blocks) or (None if cut_off else _bare_code(text, reasoned))
    if code is not None:
        return Answer(text=text, code=code)
    if cut_off or (blocks and not blocks[-1].closed and blocks[-1].lines):
        return _cut_off(text)
    lack = "holds no code block that defines `ModelNew`" if text else "holds no answer"
    return Answer(text=text, problem=f"The reply {lack}. Give the whole file in one ```python block.")


def _with_edits(text: str, parent: str | None) -> Answer:
    if parent is None:
        return Answer(text=text, problem="There is no file to edit. Give the whole file in one ```python block.")
    try:
        return Answer(text=text, code=edited(parent, text))
    except BadEdit as error:
        return Answer(text=text, problem=f"{error} No edit was applied.")


def _cut_off(text: str) -> Answer:
    problem = (
        "The reply was cut off before its answer was complete. "
        "Reason more briefly, then give the whole file in one ```python block."
    )
    return Answer(text=text, problem=problem, cut_off=True)


def _is_unfinished_reasoning(text: str, blocks: list[Block]) -> bool:
    """Long prose that stops in mid-sentence, any code in it being far from both ends."""
    lines = text.split("\n")
    last = lines[-1].strip()
    if not (last[-1].isalnum() or last[-1] in ",:;(=") or _LIST_ITEM.match(last):
        return False
    drafts = [block for block in blocks if _DEFINES_MODEL.search(block.code)]
    if not drafts:
        return _bare_code(text, reasoned=False) is None
    before, after = lines[: drafts[-1].start], lines[drafts[-1].start + len(drafts[-1].lines) + 2 :]
    return min(sum(map(len, before)), sum(map(len, after))) > _LONG_PROSE


def _ends_inside_the_code(blocks: list[Block], cut_off: bool) -> bool:
    """An earlier block is no stand-in for a later version that was cut short. A forgotten last fence is forgiven."""
    if not blocks or blocks[-1].closed:
        return False
    code = blocks[-1].code
    if _DEFINES_MODEL.search(code):
        return cut_off or not _is_whole(code)
    return bool(_IMPORTS_TORCH.search(code)) and "ModelNew(" not in code


def _fenced_code(blocks: list[Block]) -> str | None:
    """The last block that defines `ModelNew`, with the earlier blocks that it can't do without."""
    codes = [block.code for block in blocks if block.language.startswith("py") or _is_python(block)]
    models = [index for index, code in enumerate(codes) if _DEFINES_MODEL.search(code)]
    # An excerpt in the closing remarks is no new version.
    versions = [index for index in models if _IMPORTS_TORCH.search(codes[index]) or _is_whole(codes[index])]
    if not models:
        return None
    last = (versions or models)[-1]
    has_torch = has_build = False
    for first in range(last, -1, -1):
        if has_torch and first in models[-2:]:
            break
        has_torch = has_torch or bool(_IMPORTS_TORCH.search(codes[first]))
        has_build = has_build or bool(_BUILDS.search(codes[first]))
        if has_torch and has_build:
            return "\n".join(codes[first : last + 1])
    return codes[last]


def _is_python(block: Block) -> bool:
    """Whatever its label says: models leave it out, or call a file `cuda` for what is in its strings."""
    code = block.code
    return bool(_DEFINES_MODEL.search(code) or _IMPORTS_TORCH.search(code) or _BUILDS.search(code))


def _bare_code(text: str, reasoned: bool) -> str | None:
    """Code with no fence. Among much prose, and with no tag to set it apart, it is only a draft."""
    start = _CODE_STARTS.search(text)
    if start is None or not _DEFINES_MODEL.search(text, start.start()):
        return None
    if isinstance(_parse(text), ast.Module):
        return text + "\n"
    prose = [line for line in text[: start.start()].split("\n") if not line.startswith("#")]
    if not reasoned and sum(map(len, prose)) > _LONG_PROSE // 5:
        return None
    lines = text[start.start() :].split("\n")
    code = "\n".join(lines) + "\n"
    model = next(index for index, line in enumerate(lines) if _DEFINES_MODEL.match(line))
    end = next((index for index in range(model, len(lines)) if _SENTENCE.match(lines[index])), len(lines))
    if end < len(lines):
        code = "\n".join(lines[:end]).rstrip() + "\n"
        return code if reasoned or (_is_whole(code) and sum(map(len, lines[end:])) < _LONG_PROSE) else None
    return code


def _is_whole(code: str) -> bool:
    """It parses, and `ModelNew.forward` gets as far as returning."""
    tree = _parse(code)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)] if tree else []
    methods = [node for model in classes if model.name == "ModelNew" for node in model.body]
    forwards = [node for node in methods if isinstance(node, ast.FunctionDef) and node.name == "forward"]
    return any(isinstance(node, ast.Return) for forward in forwards for node in ast.walk(forward.body[-1]))


def _parse(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
