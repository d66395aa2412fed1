import textwrap

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from kernelagent.prompts.reply import MAX_REPLY_CHARACTERS, read_reply

BUILD = """import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("twice", "torch::Tensor twice(torch::Tensor x) { return x * 2; }", functions=["twice"])
"""
MODEL = """class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.twice(x)
"""
CODE = f"{BUILD}\n{MODEL}"
DRAFT = CODE.replace("twice", "draft")
MUSING = "Let me think about the memory traffic once more.\n" * 60


def fenced(code, language="python", fence="```"):
    return f"{fence}{language}\n{code}{fence}\n"


ANSWERS = {
    "plain": f"Here it is.\n{fenced(CODE)}It is fast.",
    "no language": fenced(CODE, ""),
    "another language": fenced(CODE, "cuda"),
    "longer fence": fenced(CODE, "Python title=a.py", "`````"),
    "tildes": fenced(CODE, "py", "~~~"),
    "in a list": "1. The file:\n" + textwrap.indent(fenced(CODE), "    "),
    "fence after prose": f"Here: {fenced(CODE)}",
    "fence after code": f"```python\n{CODE.rstrip()}```\nDone.",
    "last fence forgotten": f"```python\n{CODE}",
    "begun again": f"```python\nimport torch\nx = (\n{fenced(CODE)}",
    "CRLF and BOM": "\ufeff" + fenced(CODE).replace("\n", "\r\n"),
    "no-break spaces": fenced(CODE).replace("  ", "\u00a0 ").replace(" * ", "\u202f*\u200b\u00a0"),
    "no-break spaces in a list": "1. The file:\n" + textwrap.indent(fenced(CODE), "    ").replace("  ", "\u00a0" * 2),
    "no opening tag": f"stray\n{fenced(DRAFT)}{MUSING}</think>\n{fenced(CODE)}",
    "tags on one line": f"<think>hmm</think>{fenced(CODE)}",
    "fence left open in reasoning": f"```python\n{DRAFT}Let's go.</think>\n{fenced(CODE)}",
    "tag talked about": f"{fenced(CODE)}I left out the `</think>` tag.",
    "second version": f"{fenced(DRAFT)}Or better:\n{fenced(CODE)}",
    "among other blocks": fenced("void f();\n", "cpp") + fenced(CODE) + fenced("import torch\nm = ModelNew()\n"),
    "excerpt afterwards": fenced(CODE) + "Note:\n" + fenced("class ModelNew(nn.Module):\n    ...\n"),
    "in two blocks": f"{fenced(BUILD)}And the module:\n{fenced(MODEL)}",
    "bare": CODE,
    "bare after reasoning": f"{MUSING}</think>\n\n{CODE}",
    "bare among remarks": f"Here is the file:\n\n{CODE}\nThis doubles x.",
    "long remarks with no full stop": f"{fenced(CODE)}{MUSING}Enjoy",
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_answers_code_is_found(name):
    answer = read_reply(ANSWERS[name])
    assert (answer.code, answer.problem, answer.cut_off) == (CODE, None, False)


@pytest.mark.parametrize(
    "code",
    [
        CODE.replace("(self, x):", "(self, x)"),
        CODE + "# </think>\n",
        CODE + 'tag = "a </think> b"\n',
        CODE + 'def f():\n    """\n    ```\n    f()\n    ```\n    """\n',
        CODE.replace("class ModelNew", "class Fast") + "ModelNew = Fast\n",
    ],
)
def test_code_is_returned_as_written(code):
    assert read_reply(fenced(code)).code == code


def test_bare_code_with_a_syntax_error_is_still_code():
    broken = CODE.replace("(self, x):", "(self, x)")
    assert read_reply(broken).code == broken


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("", True),
        (f"Perhaps:\n{fenced(DRAFT)}But wait.", True),
        (f"</think>\n```python\n{CODE}", True),
        (f"<think>\n{fenced(DRAFT)}", False),
        (f"{MUSING}{DRAFT}{MUSING}But this needs", False),
        (f"{MUSING}{fenced(DRAFT)}{MUSING}But this needs", False),
        (f"{fenced(DRAFT)}</think>\n```python\n{CODE[:-30]}", False),
        (f"{fenced(DRAFT)}That is wrong. Instead:\n```python\n{BUILD}", False),
    ],
)
def test_a_draft_in_a_cut_off_reply_is_no_answer(text, flag):
    answer = read_reply(text, flag)
    assert (answer.code, answer.cut_off) == (None, True)
    assert "cut off" in answer.problem


def test_a_cut_in_the_closing_remarks_loses_nothing():
    assert read_reply(f"hmm</think>{fenced(CODE)}This is fa", cut_off=True).code == CODE


@pytest.mark.parametrize(
    "text", ["", "I can't.", fenced(BUILD), f"{fenced(DRAFT)}</think>No idea.", f"{MUSING}{DRAFT}{MUSING}"]
)
def test_no_code(text):
    answer = read_reply(text)
    assert (answer.code, answer.cut_off) == (None, False)
    assert "```python" in answer.problem


def test_the_text_is_without_the_reasoning():
    assert read_reply("hmm</think>\n\nNo.").text == "No."


def test_the_size_limit():
    at_the_limit = fenced(CODE).ljust(MAX_REPLY_CHARACTERS)
    assert read_reply(at_the_limit).code == CODE
    assert "limit" in read_reply(at_the_limit + " ").problem


@pytest.mark.parametrize("piece", ["`", " ", "\n", "a", "(", "```\n", "</think>", "<think>\n", "from a.", "`a"])
def test_repetition_up_to_the_limit_is_read(piece):
    """Quadratic work on any of these would not end."""
    answer = read_reply("x" + piece * (MAX_REPLY_CHARACTERS // len(piece) - 1))
    assert answer.code is None


PIECES = [CODE, DRAFT, MODEL, BUILD, MUSING, "```", "```python", "~~~", "<think>", "</think>", "\n", "\r\n", " ", "#"]
anything = st.lists(st.sampled_from(PIECES) | st.text(max_size=20), max_size=25).map("".join)
seeded = settings(max_examples=300, deadline=None, database=None)


@seed(1)
@seeded
@given(anything, st.booleans())
def test_any_text_gives_code_or_a_problem(text, cut_off):
    answer = read_reply(text, cut_off)
    assert (answer.code is None) != (answer.problem is None)
    if answer.code is not None:
        assert "ModelNew" in answer.code
        assert not answer.cut_off


@seed(2)
@seeded
@given(anything, st.sampled_from(["```", "````", "~~~"]), st.sampled_from(["", "python"]), st.integers(0, 6))
def test_no_reasoning_changes_the_answer(reasoning, fence, language, indent):
    block = textwrap.indent(fenced(CODE, language, fence), " " * indent)
    assert read_reply(f"{reasoning}\n</think>\n{block}").code == CODE


def test_no_cut_yields_the_draft_or_a_part_of_the_answer():
    text = f"hmm\n{fenced(DRAFT)}</think>\n{fenced(CODE)}Done."
    assert {read_reply(text[:end], cut_off=True).code for end in range(len(text))} == {None, CODE}
