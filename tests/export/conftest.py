import pytest
import torch


@pytest.fixture(autouse=True)
def own_extensions(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.getbasetemp() / "extensions"))


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
