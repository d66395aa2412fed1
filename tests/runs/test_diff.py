import difflib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelagent.runs.report.diff import unified_diff

LINES = st.lists(st.sampled_from(["", "}", *"abcdefgh"]), max_size=40)


def patched(old, diff):
    new, at = [], 0
    for line in diff:
        if hunk := re.match(r"@@ -(\d+)(,0)?", line):
            start = int(hunk[1]) - (not hunk[2])
            new, at = new + old[at:start], start
        elif line[0] == "+":
            new.append(line[1:])
        else:
            assert old[at] == line[1:]
            new, at = new + [line[1:]] * (line[0] == " "), at + 1
    return new + old[at:]


@given(LINES, LINES, st.sampled_from([1, 9]))
def test_the_diff_turns_the_old_into_the_new(old, new, times):
    assert patched(old * times, unified_diff(old * times, new * times)) == new * times


def test_an_ordinary_edit_reads_as_in_any_diff():
    old = [line for number in range(200) for line in (f"void f{number}() {{", "}", "")]
    new = ["#include <cmath>", *old[:301], "    return;", *old[301:597]]
    assert unified_diff(old, new) == list(difflib.unified_diff(old, new, lineterm=""))[2:]
    assert unified_diff(old, old) == []


class Counted(str):
    looks = 0

    def __hash__(self):
        Counted.looks += 1
        return super().__hash__()


@pytest.mark.parametrize("kinds", [150, 10**6], ids=["repeated lines", "unique lines"])
def test_the_work_grows_with_the_length_and_not_with_its_square(kinds):
    looks = []
    for length in (1000, 4000):
        old = [Counted(number % kinds) for number in range(length)]
        new = [Counted("changed") if number % 2 else line for number, line in enumerate(old)]
        Counted.looks = 0
        assert patched(old, unified_diff(old, new)) == new
        looks.append(Counted.looks)
    assert looks[1] < 5 * looks[0]
