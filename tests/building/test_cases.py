"""The hard cases, built by the real nvcc. benchmarks/fast_path.py compares them with their stock builds."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from kernelagent.sandbox.build.loading import load
from kernelagent.sandbox.build.request import BuildRequest, Built

FOLDER = Path(__file__).with_name("cases")
CASES = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "task")


@pytest.fixture
def builds(cuda_builder, monkeypatch):
    made = []

    def load_inline(*args, **kwargs):
        built = cuda_builder.build(BuildRequest.from_call(*args, **kwargs))
        assert isinstance(built, Built), built.message
        made.append(built)
        return load(built)

    monkeypatch.setattr(cpp_extension, "load_inline", load_inline)
    return made


def candidate(case):
    return runpy.run_path(str(FOLDER / f"{case}.py"))["ModelNew"](64)


@pytest.mark.parametrize("case", CASES)
def test_builds_on_the_fast_path_and_loads(case, builds):
    candidate(case)
    assert {built.method for built in builds} == {"fast"}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_gives_the_tasks_output(case, builds):
    task = runpy.run_path(str(FOLDER / "task.py"))
    reference, model = task["Model"](64).cuda(), candidate(case).cuda()
    model.load_state_dict(reference.state_dict())
    (x,) = task["get_inputs"]()
    with torch.no_grad():
        torch.testing.assert_close(model(x.cuda()), reference(x.cuda()), rtol=1e-4, atol=1e-4)
