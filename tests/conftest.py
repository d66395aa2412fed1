import gc
import os
from pathlib import Path

import pytest
from shared_server import sharing_servers
from trials import LEAKY

from kernelagent.sandbox.devices.gpus import list_gpus
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.isolation.processes.warm import Warm
from kernelagent.schema.settings import JudgeSettings

gc.set_threshold(50_000)  # Importing torch and transformers otherwise sets off hundreds of collections.
OPEN = []
"""The session's evaluators."""


def pytest_collection_modifyitems(items):
    gc.freeze()  # Or every collection walks all that the tests have imported.
    items.sort(key=lambda item: item.path.parent.name in ("agent", "endpoint", "runs"))  # Short files end the run.
    if not list_gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and none was found"))


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """None of the developer's settings, and an empty build cache unless KERNELAGENT_TEST_CACHE names one."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    cache = Path(os.environ.get("KERNELAGENT_TEST_CACHE") or shared / "cache")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "KERNELAGENT_")) and not name.startswith("KERNELAGENT_TEST_"):
                patch.delenv(name)
        patch.setenv("KERNELAGENT_CACHE", str(cache))
        patch.setenv("TORCH_EXTENSIONS_DIR", str(shared / "extensions"))
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("hasty")), prepend=":")
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # Spares a compiled probe for each vector extension.
        # Or a busy host would add a third check of a winner to the evaluations that tests count.
        patch.setattr("kernelagent.agent.search.confirming.FAR", float("inf"))
        if not list_gpus():
            # No test asserts a time, so test processes need not queue for the CPU. A GPU's lease they all share.
            patch.setenv("KERNELAGENT_LOCKS", str(base))
        if "PYTEST_XDIST_WORKER" in os.environ:
            # With the cores taken, PyTorch's threads would spend their time waiting for each other.
            patch.setenv("OMP_NUM_THREADS", "1")
        with sharing_servers():
            yield


def pytest_sessionfinish():
    gc.freeze()


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Keeps a developer's .env and runs out of reach."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def warm(environment):
    with Warm() as warm:
        yield warm


def session_evaluator(device):
    with LocalEvaluator(device, JudgeSettings(baseline="eager")) as evaluator:
        OPEN.append(evaluator)
        yield evaluator


@pytest.fixture(scope="session")
def evaluator(environment):
    yield from session_evaluator("cpu")


@pytest.fixture(scope="session")
def gpu_evaluator(environment):
    yield from session_evaluator("cuda")


@pytest.fixture(params=["evaluator", pytest.param("gpu_evaluator", marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", autouse=True)
def few_judges():
    """An idle judge holds memory and is watched. Those of a file's own tasks end with the file."""
    yield
    for evaluator in OPEN:
        for judge in list(evaluator._judges.values()):
            if judge.job.task.filename == LEAKY.filename and judge.job.task != LEAKY:
                evaluator.release(judge.job.task)
