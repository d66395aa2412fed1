"""Compilers and kernels other than this machine's, each through a stand-in."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from kernelagent.errors import MachineError
from kernelagent.sandbox import toolchain
from kernelagent.sandbox.build import environment
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.loading import load
from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.devices import known_good
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.sandbox.isolation.processes.warm import Warm

MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "bare"};
PyMODINIT_FUNC PyInit_bare() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", ANSWER);
    return module;
}
"""


def build(warm, first_line):
    """Without torch's headers, it takes a second."""
    request = BuildRequest.from_call("bare", [first_line, MODULE], no_implicit_headers=True)
    return Builder(warm, None, Path("cache").absolute()).build(request, stock=True)


def script(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_a_compiler_outside_the_system_is_readable_and_the_rest_of_its_prefix_is_not(warm, tmp_path, monkeypatch):
    real = toolchain.find_toolchain()
    script("home/libexec/as", f'exec {toolchain.part_of(real.cxx, "as")} "$@"')
    script("home/bin/g++", f'exec {real.cxx} -B{tmp_path}/home/libexec -isystem {tmp_path}/home/include "$@"')
    for header in (Path("home/include/own.h"), Path("home/private/own.h")):
        header.parent.mkdir()
        header.write_text("#define ANSWER 42\n")
    monkeypatch.setenv("CXX", f"{tmp_path}/home/bin/g++")
    monkeypatch.setenv("CPATH", f"{tmp_path}/home/private")
    assert load(build(warm, "#include <own.h>")).answer == 42
    assert "Permission denied" in build(warm, f'#include "{tmp_path}/home/private/own.h"').message


@pytest.mark.parametrize(("version", "preloaded"), [(1, False), (999, True)])
def test_only_a_newer_libstdcxx_is_taken_from_the_compiler(monkeypatch, version, preloaded):
    library = Path(f"libstdc++.so.6.0.{version}").absolute()
    shutil.copy(toolchain.output(toolchain.find_toolchain().cxx, "-print-file-name=libstdc++.so.6").strip(), library)
    monkeypatch.setenv("CXX", str(script("g++", f"echo {library}")))
    assert (toolchain.newer_runtime() == library) == preloaded
    if preloaded:
        asking = "from kernelagent.sandbox.toolchain import newer_runtime; print(newer_runtime(), end='')"
        as_advised = os.environ | {"LD_PRELOAD": str(library)}
        assert subprocess.check_output([sys.executable, "-c", asking], env=as_advised, text=True) == str(library)
        with Warm() as warm, warm.spawn("kernelagent.sandbox.build.compiler:serve", Policy()) as child:
            maps = Path(f"/proc/{child.pid}/maps").read_text()
        assert {line.split()[-1] for line in maps.splitlines() if "libstdc++" in line} == {str(library)}


@pytest.fixture
def torch_for_cuda_12(monkeypatch):
    real, home = toolchain._torch_home(), Path("torch").absolute()
    home.mkdir()
    (home / "utils").symlink_to(real / "utils")
    (home / "version.py").write_text("__version__ = '2.11.0+cu128'\ncuda: Optional[str] = '12.8'\n")
    monkeypatch.setattr(toolchain, "_torch_home", lambda: home)
    inspect = toolchain._inspect
    monkeypatch.setattr(toolchain, "_inspect", lambda nvcc: inspect(nvcc) if nvcc.is_relative_to(Path.cwd()) else None)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{script('13/bin/nvcc', 'echo V13.0.88').parent}:{os.environ['PATH']}")


def test_an_nvcc_of_another_major_version_is_not_chosen(torch_for_cuda_12, monkeypatch):
    found = toolchain.find_toolchain()
    found.require(cuda=False)
    with pytest.raises(MachineError, match=r"CUDA 12\.8, and the only nvcc found is 13\.0\.88\. No wheel has"):
        found.require(cuda=True)
    monkeypatch.setattr(toolchain, "_wheels", lambda: [script("12/bin/nvcc", "echo V12.6.85").parents[1]])
    assert toolchain.find_toolchain().nvcc_version == "12.6.85"


@pytest.fixture
def landlock_abi_1(tmp_path, monkeypatch):
    """A kernel applies the first version's rules to a process that asks for no later right."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "from kernelagent.sandbox.isolation.confinement import landlock\nlandlock.abi = lambda: 1\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/site:{os.environ.get('PYTHONPATH', '')}")


def test_a_stock_build_works_under_landlock_abi_1(landlock_abi_1):
    with Warm() as warm:
        assert load(build(warm, "#define ANSWER 7")).answer == 7


RENAMES = """
import errno, os, posix
from pathlib import Path
from triton.runtime.cache import FileCacheManager
from kernelagent.sandbox.isolation.confinement.layers import confine
from kernelagent.sandbox.isolation.confinement.policy import Policy

def refusal(rename, *paths):
    try:
        rename(*paths)
    except OSError as error:
        return error.errno

confine(Policy(), Path.cwd(), required=True)
assert Path(FileCacheManager("key").put(b"code", "kernel.cubin")).read_bytes() == b"code"
os.makedirs("a/folder")
Path("a/folder/file").write_text("text")
assert refusal(posix.rename, "a/folder", "folder") == errno.EXDEV
Path("a/folder").rename("folder")
assert (Path("folder/file").read_text(), os.listdir("a")) == ("text", [])
assert refusal(os.replace, "folder/file", "../outside") == errno.EACCES
"""


def test_tritons_cache_works_under_landlock_abi_1(landlock_abi_1, tmp_path):
    pytest.importorskip("triton")
    Path("scratch").mkdir()
    variables = os.environ | {"TRITON_CACHE_DIR": f"{tmp_path}/scratch/triton"}
    done = subprocess.run(
        [sys.executable, "-Pc", RENAMES], cwd="scratch", env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_known_good_cuda_kernel_builds_on_the_fast_path(cuda_builder, monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.load_inline", BuildRequest.from_call)
    scope = {}
    exec(known_good.candidate("cuda"), scope)
    assert cuda_builder.build(scope["extension"]).method == "fast"


def test_compute_sanitizer_comes_from_the_path_or_else_from_a_wheel_that_has_all_of_it(tmp_path, monkeypatch):
    script("wheel/bin/nvcc", "echo V13.0.88")
    script("wheel/bin/compute-sanitizer", "")
    monkeypatch.setattr(toolchain, "_wheels", lambda: [tmp_path / "wheel"])
    monkeypatch.setenv("CUDA_HOME", f"{tmp_path}/wheel")
    monkeypatch.setenv("PATH", f"{tmp_path}/system")
    assert toolchain.find_toolchain().sanitizer is None
    for folder in ("wheel/compute-sanitizer", "system"):
        assert script(f"{folder}/compute-sanitizer", "") == toolchain.find_toolchain().sanitizer


def test_a_compiler_with_its_own_sysroot_finds_debians_pyconfig(tmp_path, monkeypatch):
    (tmp_path / "include/some-linux-gnu").mkdir(parents=True)
    (tmp_path / "include/some-linux-gnu/pyconfig.h").write_text("int found;")
    changes = {"python_include": tmp_path / "include/python3", "cxx": tmp_path / "conda/g++"}
    tools = toolchain.find_toolchain().model_copy(update=changes)
    monkeypatch.setitem(sysconfig.get_config_vars(), "MULTIARCH", "some-linux-gnu")
    with mock.patch.dict(os.environ):
        environment.enter(tools, None)
        text = subprocess.check_output(["g++", "-E", "-xc++", "-"], input=b"#include <some-linux-gnu/pyconfig.h>")
    assert b"int found;" in text
