"""`hotspots`. On the CPU it runs against a clock that only the modules move."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import kernelagent
from kernelagent.models import timeline


class Work(nn.Module):
    now = 0

    def __init__(self, milliseconds, *inner):
        super().__init__()
        self.milliseconds, self.inner = milliseconds, nn.ModuleList(inner)

    def forward(self, x):
        Work.now += self.milliseconds / 1000
        for module in self.inner:
            x = module(x)
        return x


class Block(Work):
    pass


class Norm(Work):
    pass


def test_shares_with_and_without_submodules(monkeypatch):
    monkeypatch.setattr(timeline, "time", SimpleNamespace(perf_counter=lambda: Work.now))
    model = Work(10, Norm(5), Block(10, Norm(40), Block(30, Norm(5))))
    model.unused = nn.ReLU()
    block, norm = found = kernelagent.hotspots(model, [torch.ones(1), {"x": torch.ones(2)}])
    assert (block.name, block.instances, block.calls, block.path) == ("Block", 2, 4, "inner.1")
    assert (block.share, block.own_share, block.time_ms) == pytest.approx((0.85, 0.4, 170))
    assert (norm.share, norm.own_share, norm.path) == (pytest.approx(0.5), pytest.approx(0.5), "inner.1.inner.0")
    assert str(found).splitlines()[1].split() == ["Block", "85.0%", "40.0%", "170.00", "2", "inner.1"]
    assert "<td>inner.1.inner.0</td>" in found._repr_html_()


def test_the_model_is_left_as_it_was_even_if_it_raises():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Linear(4, 4))
    kernelagent.hotspots(model, torch.randn(3, 4))
    with pytest.raises(RuntimeError):
        kernelagent.hotspots(model, torch.randn(3, 5))
    assert [module.training for module in model] == [True, False, True]
    assert model[0].num_batches_tracked == 0
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model)


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_submodule_that_the_fused_path_passes_over_is_warned_of(caplog, is_fused):
    model, x = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, batch_first=is_fused)), torch.randn(2, 3, 8)
    kernelagent.hotspots(model, x)
    kernelagent.capture(model, "0.norm1", x)
    assert ["never runs" in message for message in caplog.messages] == [True, True] * is_fused
    assert ("0.norm1 never runs" in caplog.text) == is_fused


@pytest.mark.gpu
def test_a_gpus_time_goes_to_the_module_that_launched_the_work():
    class Waits(nn.Module):
        def forward(self, x):
            return x[0, 0].item()

    model = nn.Sequential(nn.Linear(8192, 8192, device="cuda"), Waits())
    assert [spot.name for spot in kernelagent.hotspots(model, torch.randn(8192, 8192).cuda())] == ["Linear", "Waits"]
