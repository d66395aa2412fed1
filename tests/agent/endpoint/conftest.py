import pytest


@pytest.fixture(autouse=True)
def nothing_configured(monkeypatch, tmp_path):
    """No test here sees the developer's key, server or `.env`."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    for name in ("MODEL", "PRICES", "REPLY_SECONDS"):
        monkeypatch.delenv(f"KERNELAGENT_{name}", raising=False)
    monkeypatch.chdir(tmp_path)
