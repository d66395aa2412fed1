"""Replies that edit their parent."""

import pytest

from kernelagent.prompts.reply import read_reply

FIRST = "void first() {\n    if (a) {\n        b();\n    }\n}\n"
PARENT = f"import torch\nsource = '''\n{FIRST}void second() {{\n    c(1);  \n}}\n'''\nclass ModelNew: ...\n"


def edit(old, new):
    return f"```text\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n```\n"


@pytest.mark.parametrize(
    ("reply", "old", "new"),
    [
        (edit("void first() {\n...\n}\n", "void first() {}\n"), FIRST, "void first() {}\n"),
        (edit("    c(1);\n", ""), "    c(1);  \n", ""),
        (edit("c(1)\n", "c(2)\n"), "c(1)", "c(2)"),
        (edit("c(1)\n", "c(2)\n") + "Then:\n" + edit("c(2)\n", "c(3)\n"), "c(1)", "c(3)"),
        (edit("c(1)\n", "draft\n") + "</think>" + edit("b()\n", "d()\n"), "b()", "d()"),
        ("Why. " * 900 + "\n<<<<<<< SEARCH\nb()\n=======\nd()\n>>>>>>> REPLACE", "b()", "d()"),
        (edit("class ModelNew: ...\n", "class ModelNew: pass\n"), ": ...", ": pass"),
        (edit("b()\n", "d()\n") + f"No, all of it:\n```python\n{PARENT.replace('b()', 'e()')}```", "b()", "e()"),
    ],
    ids=["a function", "deleted", "part of a line", "in turn", "a draft", "no fence", "the class", "then a file"],
)
def test_edits_give_the_whole_file(reply, old, new):
    assert read_reply(reply, parent=PARENT).code == PARENT.replace(old, new)


@pytest.mark.parametrize(
    ("reply", "more", "words"),
    [
        (edit("b()\n", "d()\n") + edit("}\n", "x\n"), {}, "edit 2 begins with lines that are in the file 2 times"),
        (edit("void third() {\n", ""), {}, "0 times, not once: `void third() {`"),
        (edit("void second() {\n...\n    }\n", ""), {}, "do not follow"),
        (edit("", "x\n"), {}, "is empty"),
        (edit("void first() {\n...\n", "x\n"), {}, "`...` at one end"),
        ("<<<<<<< SEARCH\nb()\n=======\nd(", {}, "lacks its"),
        ("</think>" + edit("b()\n", "d()\n"), {"cut_off": True}, "cut off"),
        (edit("b()\n", "d()\n"), {"parent": None}, "no file to edit"),
    ],
)
def test_a_bad_edit_gives_no_code_and_says_why(reply, more, words):
    answer = read_reply(reply, **{"parent": PARENT} | more)
    assert answer.code is None and words in answer.problem
