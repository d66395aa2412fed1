"""How a model is divided into blocks, and its time among them."""

from collections import Counter
from pathlib import Path

import pytest
import torch

from kernelagent.models.examples import Examples
from kernelagent.models.timeline import Span
from kernelagent.models.workload.blocks import Captured, Finder, baseline_times


def test_a_resnets_blocks_stay_whole_where_the_width_changes():
    from transformers import ResNetConfig, ResNetModel

    with torch.device("meta"):
        model = ResNetModel(ResNetConfig())
    blocks = Finder(Examples(model, print), [model], None, Path())._first
    counts = Counter(type(block).__name__ for block in blocks)
    assert counts == {"ResNetEmbeddings": 1, "ResNetBottleNeckLayer": 16, "AdaptiveAvgPool2d": 1}


@pytest.mark.parametrize(("eager_ms", "expected"), [(10, [3, 1]), (5, [3.75, 1.25])])
def test_blocks_together_take_no_longer_than_the_baseline(eager_ms, expected):
    blocks = [Captured("", "", "", None, [Span(None, ms, [], ("", False, 0))], 0) for ms in (6, 2)]
    assert baseline_times(blocks, eager_ms, time_ms=5, busy_ms=5) == pytest.approx(expected)
