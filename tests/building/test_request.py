import inspect

import pytest
from torch.utils.cpp_extension import load_inline

from kernelagent.sandbox.build import flags
from kernelagent.sandbox.build.request import MAX_SOURCE, BuildRequest, cuda_line
from kernelagent.sandbox.build.tokens import Unsupported


def test_takes_the_arguments_of_load_inline():
    ours, theirs = (
        inspect.signature(function).parameters.values() for function in (BuildRequest.from_call, load_inline)
    )
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


def test_only_what_changes_the_result_changes_the_digest():
    sources = ["a", "b"]
    plain = BuildRequest.from_call("x", sources, functions="f")
    same = BuildRequest.from_call("x", "a\nb", [], None, ["f"], [""], verbose=True, build_directory="/elsewhere")
    assert plain.digest == same.digest
    assert sources == ["a", "b"]
    assert plain.digest != BuildRequest.from_call("x", sources, functions="f", extra_cflags=["-O2"]).digest


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"cpp_sources": None}, TypeError, "cpp_sources must be a string"),
        ({"functions": ("f",)}, ValueError, "functions must be a list or a dict"),
        ({"extra_cflags": "-O3"}, TypeError, "extra_cflags must be a list"),
        ({"sources": "a"}, TypeError, "sources"),
        ({"cuda_sources": "a" * (MAX_SOURCE + 1)}, ValueError, "at most"),
    ],
)
def test_a_bad_call_says_what_is_wrong(arguments, error, words):
    with pytest.raises(error, match=words):
        BuildRequest.from_call(**{"name": "x", "cpp_sources": "", **arguments})


def test_lines_of_the_cuda_file_count_the_implicit_headers():
    request = BuildRequest.from_call("x", "", ["first", "  second"])
    assert [cuda_line(request, line) for line in (3, 4, 5, 6)] == [None, "first", "second", None]
    assert cuda_line(request.model_copy(update={"no_implicit_headers": True}), 1) == "first"


def test_the_host_half_gets_the_flags_that_nvcc_would_pass_on():
    given = [
        "-O3 --use_fast_math",
        "-DN=4",
        "-Xcompiler",
        "-fopenmp,-mavx2",
        "-gencode",
        "arch=compute_90a,code=sm_90a",
    ]
    own = flags.read(BuildRequest.from_call("x", "", "k", extra_cflags=["-O1"], extra_cuda_cflags=given))
    assert (own.main, own.host) == (["-O1"], ["-O3", "-DN=4", "-fopenmp", "-mavx2"])
    assert "-gencode=arch=compute_90a,code=sm_90a" in own.device


@pytest.mark.parametrize("flag", ["-fplugin=a.so", "-include a.h", "-O2; true", "$$(true)", "-Werror", "-DA='b c'"])
def test_other_flags_are_left_to_stock(flag):
    with pytest.raises(Unsupported):
        flags.read(BuildRequest.from_call("x", "", extra_cflags=[flag]))


def test_similar_flags_share_a_header_and_no_definition_reaches_it():
    assert flags.of_header(["-O3", "-fopenmp", "-march=native", "-Dfloat=int"]) == flags.of_header(
        ["-march=native", "-funroll-loops", "-fopenmp", "-O2"]
    )
    assert flags.of_header(["-O3", "-O0", "-DA"]) == ()


def test_native_is_the_devices_architecture():
    given = ["-arch=native", "-arch", "native", "-Xcompiler=-march=native"]
    assert flags.pin_native(given, "9.0") == ["-arch=sm_90", "-arch", "sm_90", "-Xcompiler=-march=native"]
