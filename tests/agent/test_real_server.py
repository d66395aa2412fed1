"""Opt-in: the whole loop against a real server, with a model too small to write a kernel.

    transformers serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000 --device cpu &
    export KERNELAGENT_TEST_BASE_URL=http://127.0.0.1:8000/v1 KERNELAGENT_TEST_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct

One test needs a server that cuts a reply off by default, as that one and `llama-server -n 24` do.
KERNELAGENT_TEST_EXTRA_BODY is its --extra-body.
"""

import json
import os
import subprocess
import sys

import pytest

from kernelagent.agent.llm.endpoint.client import Endpoint
from kernelagent.agent.llm.endpoint.settings import resolve
from kernelagent.runs.exchange import EndpointSettings, Message, Request
from kernelagent.runs.store import read_run

URL = os.environ.get("KERNELAGENT_TEST_BASE_URL")
MODEL = os.environ.get("KERNELAGENT_TEST_MODEL")
EXTRA_BODY = json.loads(os.environ.get("KERNELAGENT_TEST_EXTRA_BODY", "null"))
TASK = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 2


def get_inputs():
    return [torch.randn(64, 64)]
"""


pytestmark = pytest.mark.skipif(
    not (URL and MODEL), reason="set KERNELAGENT_TEST_BASE_URL and KERNELAGENT_TEST_MODEL to run it"
)


def test_a_small_model_spends_the_budget_and_every_failure_is_recorded(tmp_path):
    def kernelagent(*arguments):
        command = [sys.executable, "-m", "kernelagent", *arguments, "--json"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1800)

    (tmp_path / "task.py").write_text(TASK)
    options = ["--device", "cpu", "--baseline", "eager", "--attempts", "3", "--max-tokens", "12"]
    done = kernelagent("optimize", "task.py", "--model", MODEL, "--base-url", URL, *options)
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr
    result = json.loads(done.stdout)
    assert result["best"] is None
    assert len(result["attempts"]) == 3
    for verdict in result["attempts"]:
        assert verdict["status"] not in ("ok", "harness_error")
        assert verdict["message"]
    assert json.loads(kernelagent("show", result["run"]).stdout)["attempts"] == result["attempts"]
    cut_off = [each for each in read_run(tmp_path / result["run"]).attempts if each.reply.cut_off]
    assert cut_off
    for attempt in cut_off:
        assert "cut off" in attempt.verdict.message
        assert (attempt.reply.usage.output_tokens, attempt.reply.usage.estimated) == (12, False)


def test_a_reply_that_the_servers_default_cuts_off_gets_more_room():
    endless = "Go on with this, and never stop: " + "one two three four five " * 12
    request = Request(id="001", number=1, messages=[Message(role="user", content=endless)])
    connection = resolve(EndpointSettings(model=MODEL, base_url=URL, temperature=0, extra_body=EXTRA_BODY))
    with Endpoint(connection) as llm:
        first = llm.complete(request)
        if not first.cut_off:
            pytest.skip("this server's default let the reply end by itself")
        assert first.limit_raised
        # It would go on for 32,768 tokens.
        connection.settings.context = first.usage.input_tokens + 2 * first.usage.output_tokens
        assert llm.complete(request).usage.output_tokens > first.usage.output_tokens
