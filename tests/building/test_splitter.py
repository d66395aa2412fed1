"""Seeded property tests of the splitter, and the sources that it must leave to stock."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelagent.sandbox.build.splitter import split
from kernelagent.sandbox.build.tokens import Malformed, Source, Unsupported

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

# Each piece has a MARK, which must end up in the named halves and no other. ID makes names unique.
PIECES = [
    ("device", "__global__ void kID ( float * x ) { x [ 0 ] = MARK ; }"),
    ("device", "template < int N = ( 2 > 1 ) > static __global__ void __launch_bounds__ ( 64 ) kID ( ) { MARK ; }"),
    ("device", "__device__ __forceinline__ float fID ( float x ) { if ( x < 0 ) { return MARK ; } return x ; }"),
    ("device", "__constant__ float cID [ 2 ] = { 1 , MARK } ;"),
    ("device", "struct SID { int a ; __device__ SID ( ) : a { 1 } { MARK ; } } ;"),
    ("device", "using namespace nvcuda :: MARK ;"),
    ("host", "torch :: Tensor hID ( torch :: Tensor x ) { k < 1 , T < 2 > > <<< dim3 ( 1 , 2 ) , 3 >>> ( MARK ) ; }"),
    ("host", "std :: vector < at :: Tensor > hID ( int n = 1 ) { auto f = [ & ] { return MARK ; } ; }"),
    ("host", "static int vID = MARK ;"),
    ("host", "struct PID { torch :: Tensor MARK ; } ;"),
    ("both", "constexpr int nID = MARK ;"),
    ("both", "typedef struct { float MARK ; } TID ;"),
    ("both", "enum class EID : int { MARK , other } ;"),
    ("both", "constexpr int gID ( int x ) { return x << MARK ; }"),
]
GAPS = [" ", "\n", "\t", " /* } <<< ' */ ", ' // { __global__ "\n', " \\\n", "\r\n"]
WRAPPERS = ["%s", "namespace a { %s }", "namespace { %s }", 'extern "C" { %s }', "\n#if 1\n%s\n#endif\n"]
LITERALS = ["", 'const char* sID = "};<<<\\"";', "const char qID = '{';", 'const char* rID = R"x(\n)" }\n)x";']


@st.composite
def programs(draw):
    parts, homes = [], {}
    for number, (home, piece) in enumerate(draw(st.lists(st.sampled_from(PIECES), max_size=8))):
        gaps = draw(st.lists(st.sampled_from(GAPS), min_size=1, max_size=5))
        text = "".join(word + gaps[n % len(gaps)] for n, word in enumerate(piece.split()))
        text = draw(st.sampled_from(WRAPPERS)) % text + draw(st.sampled_from(LITERALS))
        parts.append(text.replace("ID", str(number)).replace("MARK", f"mark{number}"))
        homes[f"mark{number}"] = home
    return "\n".join(parts), homes


def line_of(word, text):
    return text.count("\n", 0, text.index(word)) if word in text else None


@seeded
@given(programs())
def test_each_declaration_goes_to_its_half_and_keeps_its_line(program):
    text, homes = program
    halves = split(text)
    for mark, home in homes.items():
        assert line_of(mark, halves.device) == (line_of(mark, text) if home != "host" else None)
        assert line_of(mark, halves.host) == (line_of(mark, text) if home != "device" else None)


@seeded
@given(programs())
def test_each_half_is_well_formed_and_free_of_the_others_language(program):
    halves = split(program[0])
    device, host = ([token.text for token in Source(half).code] for half in (halves.device, halves.host))
    assert "torch" not in device
    assert "<<<" not in "".join(word for word in host if '"' not in word)
    assert host.count("__cudaPushCallConfiguration") == program[0].count(">>>")


REAL = [
    re.search(r'CUDA = r"""(.*?)"""', path.read_text(), re.DOTALL)[1]
    for path in sorted(Path(__file__).with_name("cases").glob("*.py"))
    if path.stem != "task"
]
SCRAPS = [*"(){}[]<>;:,=#\"'\\\n", "<<<", ">>>", "::", "/*", "", "__global__", "__device__", "__host__", "static"]
SCRAPS += ["template", "namespace", "struct", "operator", "extern", "\n#if 0\n", "\n#endif\n", "\n#define M ", "k", "é"]


@st.composite
def damaged(draw):
    words = re.split(r"(\W)", draw(st.sampled_from(REAL)))
    for _ in range(draw(st.integers(1, 3))):
        words[draw(st.integers(0, len(words) - 1))] = draw(st.sampled_from(SCRAPS))
    return "".join(words)


@settings(seeded, max_examples=600)
@given(damaged() | st.lists(st.sampled_from(SCRAPS), max_size=12).map(" ".join) | st.text(max_size=30))
def test_any_text_is_split_line_for_line_or_refused(text):
    try:
        halves = split(text)
    except (Unsupported, Malformed):
        return
    assert halves.device.count("\n") == halves.host.count("\n") == text.count("\n")


def test_a_launch_becomes_a_call_of_the_stub():
    host = split("void f() { if (a) ns::k<T, 4><<<g, b, 0, s>>>(x, y); else ::j<<<1, 1>>>(); }").host
    assert "".join(host.split()) == (
        "voidf(){if(a)(__cudaPushCallConfiguration(g,b,0,s)?(void)0:ns::k<T,4>(x,y));"
        "else(__cudaPushCallConfiguration(1,1)?(void)0:::j());}"
    )


@pytest.mark.parametrize(
    "text",
    [
        "__global__ void k() {} void f() { k(); }",
        "template <int> __global__ void k() {} void f() { k<1>(); }",
        "void g() {} void f() { g<<<1, 1>>>(); }",
        "void f() { __shared__ float s[4]; }",
        "void f() { auto g = [] __device__ (int i) {}; }",
        "#define N 4\n#include <torch/extension.h>",
        "#ifdef __CUDACC__\nint a;\n#endif",
        "#if A\nvoid f() {\n#else\nvoid f(int) {\n#endif\n}",
        "#define KERNEL(name) __global__ void name() {}\nKERNEL(a)\nvoid f() {}",
        "__constant__ float a, b; void f() { cudaMemcpyToSymbol(b, 0, 4); }",
        "__managed__ int a;",
        "void f() { table[0]<<<1, 1>>>(); }",
    ],
)
def test_what_it_cannot_be_sure_of_is_left_to_stock(text):
    with pytest.raises(Unsupported):
        split(text)


@pytest.mark.parametrize(("text", "line"), [("void f() {\n g(1;\n}", 2), ('\n\nchar* s = "a\nb";', 3), ("}\n", 1)])
def test_broken_text_is_refused_with_its_line(text, line):
    with pytest.raises(Malformed) as refusal:
        split(text)
    assert refusal.value.line == line
