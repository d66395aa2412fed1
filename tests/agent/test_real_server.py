"""Opt-in: the whole loop against a real server, with a model too small to write a kernel. See docs/endpoints.md."""

import json
import os
import subprocess
import sys

import pytest

URL = os.environ.get("KERNELAGENT_TEST_BASE_URL")
MODEL = os.environ.get("KERNELAGENT_TEST_MODEL")
TASK = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 2


def get_inputs():
    return [torch.randn(64, 64)]
"""


@pytest.mark.skipif(not (URL and MODEL), reason="set KERNELAGENT_TEST_BASE_URL and KERNELAGENT_TEST_MODEL to run it")
def test_a_small_model_spends_the_budget_and_every_failure_is_recorded(tmp_path):
    def kernelagent(*arguments):
        command = [sys.executable, "-m", "kernelagent", *arguments, "--json"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1800)

    (tmp_path / "task.py").write_text(TASK)
    options = ["--device", "cpu", "--baseline", "eager", "--attempts", "3", "--max-tokens", "150"]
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
