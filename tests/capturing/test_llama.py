"""The worked example of docs/your-model.md, small and on the CPU, with its model-written replies."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import kernelagent
from kernelagent.cli.commands import app
from kernelagent.sandbox.judge.qualify.sources import class_sources

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "llama.py"))


def test_from_a_llama_model_to_a_patched_one(example, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    example["main"](["capture", "--device", "cpu"])
    assert "LlamaRMSNorm" in capsys.readouterr().out.partition("Wrote")[0]

    options = {"device": "cpu", "baseline": "eager", "attempts": 2}
    result = kernelagent.optimize("llama_task.py", replies=EXAMPLES / "replies", run_dir="run", **options)
    listed_only, any_length = result.attempts
    assert (listed_only.status, any_length.status) == ("wrong", "ok"), (listed_only.message, any_length.message)
    assert "not listed" in listed_only.message
    assert [each.size["seq"] for each in any_length.sizes] == [8, 32, 64]
    assert "hidden_states.pow(2).mean" in "".join(path.read_text() for path in Path("run").rglob("request.json"))

    Path("run").rename("moved")
    torch.save({"weight": torch.randn(128)}, "own.pt")  # The judge gives them to a second instance.
    done = CliRunner().invoke(app, ["export", "moved", "-o", "fast_llama.py", "--device", "cpu", "--weights", "own.pt"])
    assert done.exit_code == 0, done.output
    example["main"](["compare", "fast_llama.py", "--device", "cpu", "--no-compile", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert "Patched 5 submodules" in printed
    assert "length 13: match" in printed and "length 57: match" in printed


def test_attention_is_captured_with_its_config_and_the_functions_that_it_calls(example):
    model = example["build_model"](example["CPU"], "cpu")
    model.config._name_or_path = "/home/someone/checkpoint"
    examples = [torch.randint(512, (batch, seq)) for batch, seq in [(1, 8), (3, 24)]]
    file = kernelagent.capture(model, "model.layers.1.self_attn", examples)
    assert "someone" not in file.read_text()
    task = runpy.run_path(str(file))
    assert task["SIZES"] == [{"batch": 1, "seq": 8}, {"batch": 3, "seq": 24}]
    attention = task["Model"](*task["get_init_inputs"]())
    assert attention(*task["get_inputs"](batch=2, seq=11))[0].shape == (2, 11, 128)
    sources = class_sources(attention, lambda: attention(*task["get_inputs"]()))
    names = {each.name.rpartition(".")[2] for each in sources}
    assert names >= {"LlamaAttention", "apply_rotary_pos_emb", "rotate_half", "sdpa_attention_forward"}, names
    assert "eager_attention_forward" not in names
