import pytest

from kernelagent.agent.search.constants import constants_in, with_values
from kernelagent.agent.search.fingerprint import fingerprint


def with_cpp(body, prefix="r"):
    return f'source = {prefix}"""\nint f(int x);\n{body}\n"""\n'


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x = 1\n", "# Idea: none\n\nx = 1  # one\n\n"),
        ("x = 1\n", "x = 1\r\n"),
        (with_cpp("g(1);\nh(2);"), with_cpp("// First.\n  g(1);  // one\n\n/* Then\n   two. */\nh(2);")),
        (with_cpp("g({N});", "f"), with_cpp("// First.\ng({N});  // one", "f")),
        ("def (\n", "# broken\n\ndef (\n"),
    ],
)
def test_the_same_code(one, other):
    assert fingerprint(one) == fingerprint(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x = 8 // 2\n", "x = 8 // 4\n"),
        ("x = 1\n", "x = 1.0\n"),
        ('exec("""\nx = 8 // 2\n""")\n', 'exec("""\nx = 8 // 4\n""")\n'),
        ("if a:\n    b()\nc()\n", "if a:\n    b()\n    c()\n"),
        (with_cpp("#pragma unroll\ng();"), with_cpp("g();")),
        (with_cpp('g("a // b");'), with_cpp('g("a // c");')),
        (with_cpp('g(\'"\'); h("// b");'), with_cpp('g(\'"\'); h("// c");')),
        (with_cpp("// one \\\ng();"), with_cpp("// one\ng();")),
        (with_cpp("#define A 1 \\\n\ng();"), with_cpp("#define A 1 \\\ng();")),
        (with_cpp("# not a comment\ng();"), with_cpp("g();")),
        (with_cpp("// {N} g();", "f"), with_cpp("{N} g();", "f")),
        ("def (\n", "class (\n"),
    ],
)
def test_other_code(one, other):
    assert fingerprint(one) != fingerprint(other)


@pytest.mark.parametrize(
    ("line", "name", "others"),
    [
        ("BLOCK = 256  # tune: 128, 256, 512", "BLOCK", ["128", "512"]),
        ("    self.rows: int = 256 # tune:0,-1 (0 is off)", "rows", ["0", "-1"]),
        ("constexpr int TILE = 256;  // tune: 2, 4, 4", "TILE", ["2", "4"]),
        ("#define UNROLL 256  // tune: 1, 2\r", "UNROLL", ["1", "2"]),
        ("#define UNROLL (256)  // tune: 1u, 0x20", "UNROLL", ["1u", "0x20"]),
        ("const float A = 1, B = 256;  // tune: 0.5f, 1e-3f", "B", ["0.5f", "1e-3f"]),
    ],
)
def test_a_declared_constant(line, name, others):
    code = f"x = 256\n{line}\ny = 256\n"
    assert {key: constant.others for key, constant in constants_in(code).items()} == {name: others}
    assert with_values(code, {name: "7"}) == f"x = 256\n{line.replace('256', '7', 1)}\ny = 256\n"


@pytest.mark.parametrize(
    "line",
    [
        "# BLOCK = 256  # tune: 128",
        "// int A = 4;  // tune: 8",
        "BLOCK = 256  # tune: later",
        "BLOCK = 2 * 128  # tune: 64",
        "if (x == 4)  // tune: 8",
        "A, B = 1, 2  # tune: 3",
    ],
)
def test_what_declares_nothing(line):
    assert constants_in(line) == {}


def test_lines_that_declare_a_constant_alike_change_together():
    code = "N = 4  # tune: 4, 16\nint N = 4;  // tune: 4, 16\nint N = 2;  // tune: 1\n"
    assert with_values(code, {"N": "16"}) == code.replace("= 4", "= 16")
    assert with_values(code, {"N#2": "1"}) == code.replace("= 2", "= 1")
