"""How a model is divided into blocks, and its time among them."""

from collections import Counter
from pathlib import Path

import pytest
import torch

from kernelagent.models.examples import Examples
from kernelagent.models.timeline import Span
from kernelagent.models.workload.blocks import Captured, Finder, baseline_times
from kernelagent.sandbox.harness.hardware import Cpu
from kernelagent.sandbox.judge.timing.operators import Profiler


def test_a_resnets_blocks_stay_whole_where_the_width_changes():
    from transformers import ResNetConfig, ResNetModel

    with torch.device("meta"):
        model = ResNetModel(ResNetConfig())
    blocks = Finder(Examples(model, print), [model], None, Path())._first
    counts = Counter(type(block).__name__ for block in blocks)
    assert counts == {"ResNetEmbeddings": 1, "ResNetBottleNeckLayer": 16, "AdaptiveAvgPool2d": 1}


@torch.no_grad()
def test_a_second_look_finds_other_calls_and_no_other_modules(tmp_path):
    model = torch.nn.ModuleList([torch.nn.Linear(256, 256), torch.nn.Linear(256, 512)]).eval()
    examples = Examples(model, lambda layers: layers[1](layers[0](torch.rand(256, 256))))
    finder = Finder(examples, [model], Profiler(Cpu(), "strict", None), tmp_path)
    found = finder.capture([])
    assert sorted(each.path for each in found) == ["0", "1"]
    assert finder.capture(found[:1]) == []


@pytest.mark.parametrize(("eager_ms", "expected"), [(10, [3, 1]), (5, [3.75, 1.25])])
def test_blocks_together_take_no_longer_than_the_baseline(eager_ms, expected):
    blocks = [Captured("", "", "", None, [Span(None, ms, [], ("", False, 0))], 0) for ms in (6, 2)]
    assert baseline_times(blocks, eager_ms, time_ms=5, busy_ms=5) == pytest.approx(expected)
