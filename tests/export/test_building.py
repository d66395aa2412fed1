import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from exporting import CANDIDATE, imported, rendered

from kernelagent.export.runtime import building

USE = """
import sys
sys.modules["kernelagent"] = None
import torch
from fast import ModelNew
model = ModelNew(16).eval().requires_grad_(False)
x = torch.randn(4, 16)
torch.testing.assert_close(model(x, 2.0), torch.relu(model.linear(x) * 2))
"""


def test_it_builds_without_kernelagent_or_ninja_on_the_path(tmp_path):
    (tmp_path / "bin").mkdir()
    for tool in ("c++", "as", "ld"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    Path("fast.py").write_text(rendered(lacks=["nan"]))  # Its calls are never repeated, which spares a build.
    variables = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path), "TORCH_EXTENSIONS_DIR": str(tmp_path / "built")}
    command = [sys.executable, "-W", "error:ModelNew falls back", "-c", USE]
    subprocess.run(command, env=variables, check=True, timeout=600)
    assert len([path for path in tmp_path.glob("built/**/*") if path.is_file()]) == 1


def test_with_no_compiler_the_cache_serves_and_else_the_reference(monkeypatch):
    built = imported(rendered()).ModelNew(16).eval().requires_grad_(False)
    wanted = built(x := torch.randn(4, 16), 2.0)
    monkeypatch.setenv("CXX", "/nonexistent")
    for code, served in ((CANDIDATE, 1), (CANDIDATE + "# Never built.\n", 0)):
        model = (fast := imported(rendered(code))).ModelNew(16).eval().requires_grad_(False)
        model.load_state_dict(built.state_dict())
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.testing.assert_close(model(x, 2.0), wanted)
        assert fast.stats(model)[""]["served"] == served
        assert any("can't be built" in str(each.message) for each in caught) != served


BARE = re.search(r'SOURCE = r"""(.*?)"""', CANDIDATE, re.S)[1]
COUNTERS = {
    10: '#include <pybind11/pybind11.h>\nint n = 10;\nPYBIND11_MODULE(same, m) { m.def("next", [] { return n++; }); }',
    20: BARE.replace("calls = 0", "calls = 20").replace('"count"', '"next"'),
}


def test_two_extensions_of_one_name_and_a_copy_for_each_device():
    def load(number, index):
        """Only pybind11 remembers a module by its name. It takes seconds to compile, so the other does without."""
        return building.loader("", torch.device("cpu", index))("same", COUNTERS[number], no_implicit_headers=True)

    assert [load(*each).next() for each in [(10, 0), (20, 0), (10, 0), (10, 1)]] == [10, 20, 11, 10]


def test_a_build_that_works_at_the_second_try_is_kept(monkeypatch):
    def load(index):
        return building.loader("again", torch.device("cpu", index))("again", BARE, no_implicit_headers=True)

    def load_with_no_compiler(index):
        with monkeypatch.context() as patch:
            patch.setenv("CXX", "/nonexistent")
            return load(index)

    with pytest.raises((RuntimeError, OSError, subprocess.SubprocessError)):
        load_with_no_compiler(0)
    assert load(0).count() == load_with_no_compiler(1).count() == 0


@pytest.fixture
def wheel_nvcc(monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    found = [wheel / "bin/nvcc" for wheel in building._wheels() if (wheel / "bin/nvcc").exists()]
    return found[0] if found else pytest.skip("needs nvcc from NVIDIA's wheels (the cuda extra)")


def test_nvcc_behind_a_wrapper_script(wheel_nvcc, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_wheels", list)
    wrapper = tmp_path / "nvcc"
    wrapper.write_text(f'#!/bin/sh\nexec "{wheel_nvcc}" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert building.find_cuda_home() == str(wheel_nvcc.resolve().parents[1])


def test_a_kernel_builds_and_links_with_nvidias_wheels(wheel_nvcc, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(wheel_nvcc.parents[1]))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    source = "#include <cublas_v2.h>\n__global__ void k() {}\nvoid f() { cublasCreate(nullptr); k<<<1, 1>>>(); }"
    load_inline = building.loader("", torch.device("cuda", 0))
    load_inline("k", "", source, extra_ldflags=["-lcublas"], no_implicit_headers=True, is_python_module=False)
    [library] = Path(os.environ["TORCH_EXTENSIONS_DIR"]).glob("*-80/*.so")
    assert b"sm_80" in library.read_bytes()
