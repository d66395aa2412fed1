import copy
import os
import shutil
import subprocess
import sys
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


def test_it_builds_without_kernelagent_or_ninja_on_the_path_after_a_killed_build(tmp_path):
    (tmp_path / "bin").mkdir()
    for tool in ("c++", "as", "ld"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    Path("fast.py").write_text(rendered())
    variables = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path), "TORCH_EXTENSIONS_DIR": str(tmp_path / "built")}
    command = [sys.executable, "-W", "error:ModelNew falls back", "-c", USE]
    subprocess.run(command, env=variables, check=True, timeout=600)
    [library] = tmp_path.glob("built/**/finish_*.so")
    library.unlink()
    library.with_name("lock").touch()
    subprocess.run(command, env=variables, check=True, timeout=600)
    assert library.exists()


def test_two_exports_whose_extensions_share_a_name_and_two_instances_of_one():
    def returning(number):
        source = f'#include <pybind11/pybind11.h>\nPYBIND11_MODULE(same, m) {{ m.attr("number") = {number}; }}'
        build = f"same = load_inline('same', {source!r}, no_implicit_headers=True)\n"
        code = CANDIDATE.replace("return y.t()", "return y.t() * 0 + same.number") + build
        return imported(rendered(code)).ModelNew(16).eval().requires_grad_(False)

    models = [returning(1), second := returning(2), copy.deepcopy(second)]
    assert [model(torch.ones(4, 16), 2.0).max() for model in models[:2]] == [1, 2]
    with pytest.warns(match="disagrees"):  # It does, being a constant.
        models[2](torch.ones(4, 16), 2.0)
    first, twin = (list(model._exported_dispatch.extensions.values())[-1] for model in models[1:])
    assert first.number == twin.number == 2 and first is not twin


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
    with building.careful_builds(torch.device("cuda", 0), {}):
        library = torch.utils.cpp_extension.load_inline(
            "k", "", source, extra_ldflags=["-lcublas"], no_implicit_headers=True, is_python_module=False
        )
    assert "sm_80" in Path(library).with_name("build.ninja").read_text()
