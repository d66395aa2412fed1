"""The builder, its toolchain and its stock path. Sources without torch's headers keep the stock builds short."""

import os
import platform
import subprocess

import pytest

from kernelagent.errors import MachineError
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.loading import load
from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.toolchain import find_toolchain
from kernelagent.schema.settings import cache_folder

MODULE = """
#include <Python.h>
int answer();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "bare"};
PyMODINIT_FUNC PyInit_bare() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", answer());
    return module;
}
"""


def bare(source="int answer() { return 42; }", **options):
    return BuildRequest.from_call("bare", [MODULE, source], no_implicit_headers=True, **options)


def test_what_the_fast_path_declines_is_built_by_stock_and_cached(cpu_builder):
    built = cpu_builder.build(bare())
    assert (built.method, load(built).answer) == ("stock", 42)
    assert Builder(None, None, cache_folder()).build(bare()) == built


def test_the_device_is_part_of_the_key(warm, cpu_builder, cuda_builder):
    assert cpu_builder.build(bare()).library != cuda_builder.build(bare()).library


def test_what_would_fail_at_import_is_a_build_error(cpu_builder):
    assert "undefined symbol: answer()" in cpu_builder.build(bare("")).message
    nameless = BuildRequest.from_call("bare", "int f;", no_implicit_headers=True)
    assert "Pass `functions=[...]`" in cpu_builder.build(nameless).message


def test_a_link_left_in_place_of_the_library_is_not_published(cpu_builder, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("secret")
    request = bare(extra_ldflags=[f"-o real.so && ln -s {canary} bare.so && true"], is_python_module=False)
    assert cpu_builder.build(request).message.startswith("The build left no library")


def test_a_compiler_cannot_read_the_users_files(cpu_builder, tmp_path):
    canary = tmp_path / "canary.h"
    canary.write_text("int answer() { return 1; }")
    assert "Permission denied" in cpu_builder.build(bare(f'#include "{canary}"')).message


def test_the_optimization_level_holds_under_a_shared_header(cpu_builder):
    """-O1 and -O3 both use the header made with -O2."""
    source = "void add(float* a, float* b, int n) { for (int i = 0; i < n; ++i) a[i] += b[i]; }\nvoid f() {}"
    sizes = []
    for level in ("-O1", "-O3"):
        built = cpu_builder.build(BuildRequest.from_call("level", source, functions="f", extra_cflags=[level]))
        symbols = subprocess.run(["nm", "-S", built.library], capture_output=True, text=True, check=True).stdout
        sizes += [int(line.split()[1], 16) for line in symbols.splitlines() if line.endswith("_Z3addPfS_i")]
        assert built.method == "fast"
    assert sizes[1] > 2 * sizes[0], f"the loop was not vectorized on {platform.machine()}"


@pytest.fixture
def wheel_builder(warm, monkeypatch):
    homes = [wheel for wheel in find_toolchain().wheels if (wheel / "bin" / "nvcc").exists()]
    if not homes:
        pytest.skip("needs the cuda extra")
    monkeypatch.setenv("CUDA_HOME", str(homes[0]))
    builder = Builder(warm, "7.5", cache_folder())
    assert builder.toolchain.cuda_home == homes[0].resolve()
    return builder


def test_stock_builds_with_nothing_but_wheels(wheel_builder):
    cuda = """
    #include <cublasLt.h>
    #include <cudnn.h>
    __global__ void kernel() {}
    int answer() { return cublasLtGetVersion() > 0 && cudnnGetVersion() > 0; }
    """
    built = wheel_builder.build(bare("", cuda_sources=cuda, extra_ldflags=["-lcublasLt", "-lcudnn"]))
    assert load(built).answer == 1


def test_the_fast_path_builds_with_nothing_but_wheels(wheel_builder):
    cuda = """
    __global__ void kernel(float* x) { x[0] = -FLT_MAX; }
    int answer(bool launch) {
        if (launch) kernel<<<1, 1>>>(nullptr);
        return CUDART_VERSION;
    }
    """
    built = wheel_builder.build(
        BuildRequest.from_call("wheels", "int answer(bool);", ["#include <cfloat>", cuda], functions="answer")
    )
    assert built.method == "fast"
    assert load(built).answer(False) >= 12000


def test_finds_the_toolkit_behind_a_wrapper_and_ninja_off_the_path(cuda_builder, tmp_path, monkeypatch):
    real = cuda_builder.toolchain
    wrapper = tmp_path / "bin" / "nvcc"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nPATH={os.environ["PATH"]} exec {real.nvcc} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent))
    for name in ("CUDA_HOME", "CUDA_PATH", "CXX"):
        monkeypatch.delenv(name, raising=False)
    found = find_toolchain()
    assert (found.cuda_home, found.nvcc_version) == (real.cuda_home, real.nvcc_version)
    assert found.ninja.exists()
    with pytest.raises(MachineError, match=r"Install g\+\+"):
        Builder(None, None, tmp_path).warm_up()


def test_an_unusable_cache_names_its_setting(warm, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MachineError, match="KERNELAGENT_CACHE"):
        Builder(warm, None, tmp_path / "file").warm_up()
