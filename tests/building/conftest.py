import pytest

from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.devices.gpus import list_gpus
from kernelagent.schema.settings import cache_folder


@pytest.fixture(scope="session")
def cpu_builder(warm):
    return Builder(warm, None, cache_folder())


@pytest.fixture(scope="session")
def cuda_builder(warm):
    gpus = list_gpus()
    builder = Builder(warm, gpus[0].capability if gpus else "9.0", cache_folder())
    if builder.toolchain.nvcc is None:
        pytest.skip("needs nvcc: pip install '.[cuda]'")
    return builder
