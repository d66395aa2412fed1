"""How a model is divided into blocks, and its time among them."""

from collections import Counter
from pathlib import Path

import pytest
import torch

from kernelagent.models.examples import Examples
from kernelagent.models.timeline import Span
from kernelagent.models.workload import messages as m
from kernelagent.models.workload.blocks import Captured, Finder, baseline_times
from kernelagent.models.workload.settings import settings_for
from kernelagent.sandbox.harness.hardware import Cpu
from kernelagent.sandbox.judge.timing.operators import Profiler
from kernelagent.schema.baselines import BASELINES, Baseline, Method
from kernelagent.schema.profile import Rates

WIDENING = """import torch

def get_model():
    return torch.nn.ModuleList([torch.nn.Linear(256, 512), torch.nn.Linear(512, 8192)])

def run(model):
    return model[1](model[0](torch.rand(256, 256)))
"""


@pytest.fixture
def find_blocks(monkeypatch, runner_of):
    """The second layer is given most of the time."""
    monkeypatch.setattr("kernelagent.models.workload.serve.baseline_times", lambda found, *_: [0.1, 0.8][: len(found)])
    runner = runner_of(WIDENING, entries=["0", "1"], trains=False)
    return lambda **more: runner.find_blocks(m.FindBlocks(time_ms=1, busy_ms=1, precision="strict", **more)).blocks


def test_no_block_is_left_out_for_the_rates_of_a_shared_device(find_blocks, monkeypatch):
    slow = Rates(bytes_per_second=1e3, flops={"float32": 1e3}, call_ms=0, cache_bytes=1)
    monkeypatch.setattr("kernelagent.sandbox.judge.timing.operators.measure", lambda _: slow)
    assert find_blocks() == []
    assert [(block.path, block.floor_ms) for block in find_blocks(shared_device=True)] == [("1", 0), ("0", 0)]


def test_blocks_are_listed_by_their_gain_and_numbered_in_the_order_of_their_calls(find_blocks):
    blocks = find_blocks(shared_device=True)
    assert [(block.path, block.task) for block in blocks] == [("1", "linear_2.py"), ("0", "linear.py")]


def test_a_resnets_blocks_stay_whole_where_the_width_changes():
    from transformers import ResNetConfig, ResNetModel

    with torch.device("meta"):
        model = ResNetModel(ResNetConfig())
    blocks = Finder(Examples(model, print), [model], None, Path())._first
    counts = Counter(type(block).__name__ for block in blocks)
    assert counts == {"ResNetEmbeddings": 1, "ResNetBottleNeckLayer": 16, "AdaptiveAvgPool2d": 1}


@torch.no_grad()
@pytest.mark.parametrize(("seconds", "expected"), [(98, ["0", "1"]), (100, ["1"])])
def test_blocks_from_a_hundredth_are_found_and_a_second_look_finds_no_other_modules(tmp_path, clock, seconds, expected):
    model = torch.nn.ModuleList([torch.nn.Linear(256, 256), torch.nn.Linear(256, 512)]).eval()
    clock.charge(model[0], 1)
    clock.charge(model[1], seconds)
    examples = Examples(model, lambda layers: layers[1](layers[0](torch.rand(256, 256))))
    finder = Finder(examples, [model], Profiler(Cpu(), "strict", None), tmp_path)
    found = finder.capture([])
    assert sorted(each.path for each in found) == expected
    assert finder.capture(found[:1]) == []


@pytest.mark.parametrize(
    ("eager_ms", "time_ms", "expected"), [(10, 5, [3, 1]), (5, 5, [3.75, 1.25]), (10, 20, [12, 4])]
)
def test_blocks_keep_their_shares_and_together_take_no_longer_than_the_baseline(eager_ms, time_ms, expected):
    blocks = [Captured("", "", "", None, [Span(None, ms, [], ("", False, 0))], 0) for ms in (6, 2)]
    assert baseline_times(blocks, eager_ms, time_ms, busy_ms=time_ms) == pytest.approx(expected)


def test_a_new_baseline_is_a_setting_of_a_whole_model_too(monkeypatch):
    monkeypatch.setitem(BASELINES, "aot", Baseline(Method("aot", "AOT", "both", "aot_eager"), False, False))
    found = settings_for(torch.nn.Linear(1, 1), [""], "best", on_gpu=True, generates=False)
    assert {each.name: each.lines for each in found} == {
        "eager": [],
        "compile": ["model.compile()"],
        "reduce-overhead": ['model.compile(mode="reduce-overhead")'],
        "max-autotune": ['model.compile(mode="max-autotune")'],
        "aot": ['model.compile(backend="aot_eager")'],
    }


def test_every_setting_aligns_weights_that_were_mapped_from_a_file():
    model = torch.nn.Linear(4, 4)
    for setting in range(2):
        model.weight.data = torch.arange(17.0)[1:].view(4, 4)
        exec(
            "\n".join(settings_for(model, [""], "both", on_gpu=False, generates=False)[setting].lines), {"model": model}
        )
        assert (model.weight.data_ptr() % 64, model.weight[0, 0]) == (0, 1)
