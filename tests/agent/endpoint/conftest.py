from contextlib import ExitStack

import pytest
from scripted_server import ScriptedServer

from kernelagent.agent.llm.endpoint.client import Endpoint
from kernelagent.agent.llm.endpoint.settings import resolve
from kernelagent.runs.exchange import EndpointSettings


@pytest.fixture(autouse=True)
def nothing_configured(monkeypatch, tmp_path):
    """No test here sees the developer's key, server or `.env`."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    for name in ("MODEL", "PRICES", "REPLY_SECONDS"):
        monkeypatch.delenv(f"KERNELAGENT_{name}", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(*steps, url=str, **settings):
            server = stack.enter_context(ScriptedServer(*steps))
            server.told, server.progress = [], []
            connection = resolve(EndpointSettings(**{"model": "m", "base_url": url(server.url)} | settings))
            llm = Endpoint(connection, lambda *seen: server.progress.append(seen), server.told.append, delays=[0, 0])
            return stack.enter_context(llm), server

        yield connect
