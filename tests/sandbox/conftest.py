import pytest

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.schema.settings import JudgeSettings


@pytest.fixture(scope="session")
def gpu_evaluator(environment):
    with LocalEvaluator("cuda", JudgeSettings(baseline="eager")) as evaluator:
        yield evaluator


@pytest.fixture(params=["evaluator", pytest.param("gpu_evaluator", marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def either(request):
    return request.getfixturevalue(request.param)
