"""A call like a served one skips the guard in Python. Any other must not."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from exporting import ANY_SIZE, imported, rendered
from torch.autograd import forward_ad


@pytest.fixture
def served():
    fast = imported(rendered(ANY_SIZE))
    model, x = fast.ModelNew(16).eval().requires_grad_(False), torch.randn(4, 16)
    model.raise_on_fallback = True
    model(x, 2.0)
    return fast, model, x


def test_a_like_call_skips_the_guard_and_reads_the_weights_as_they_are(served):
    fast, model, x = served
    model.linear.weight.data += 1
    with mock.patch.object(fast.Watch, "holds", side_effect=AssertionError):
        for output in (model(x.clone(), 2.0), model(scale=2.0, x=x)):
            torch.testing.assert_close(output, torch.relu(model.linear(x) * 2))
    assert fast.stats(model)[""] == {"served": 3, "fallbacks": {}}


@pytest.mark.parametrize(
    "inputs",
    [
        lambda x: (x, 3.0),
        lambda x: (x, 2),
        lambda x: (x[:2], 2.0),
        lambda x: (x.double(), 2.0),
        lambda x: (x.t().contiguous().t(), 2.0),
        lambda x: (torch.randn(65)[1:].view(4, 16), 2.0),
        lambda x: (x.to("meta"), 2.0),
        lambda x: (x.to_sparse(), 2.0),
        lambda x: (x.as_subclass(type("Mine", (torch.Tensor,), {})), 2.0),
        lambda x: (x.requires_grad_(), 2.0),
        lambda x: ([x], 2.0),
        lambda x: (x, 2.0, x),
    ],
)
def test_other_inputs_meet_the_guard(served, inputs):
    fast, model, x = served
    with pytest.raises(fast.Unverified):
        model(*inputs(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train(),
        lambda model: model.linear.train(),
        lambda model: setattr(model, "floor", 0.5),
        lambda model: delattr(model, "floor"),
        lambda model: setattr(model, "linear", torch.nn.Identity()),
        lambda model: model.linear.register_forward_hook(lambda *_: None),
        lambda model: model.linear.bias.requires_grad_(),
        lambda model: setattr(model.linear.weight, "data", model.linear.weight.data[:8]),
        lambda model: setattr(model.linear.weight, "data", model.linear.weight.data.double()),
    ],
)
def test_a_changed_model_meets_the_guard(served, change):
    fast, model, x = served
    change(model)
    with pytest.raises(fast.Unverified):
        model(x, 2.0)


def test_weights_that_were_thawed_meanwhile_get_their_gradients(served):
    fast, model, x = served
    model.requires_grad_()
    with torch.no_grad():
        model(x, 2.0)
    with pytest.raises(fast.Unverified, match="gradients"):
        model(x, 2.0)


def test_a_shallow_copy_is_looked_at_for_itself(served):
    fast, model, x = served
    (other := copy.copy(model)).floor = 0.5
    with pytest.raises(fast.Unverified, match="floor"):
        other(x, 2.0)


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("circumstance", [lambda: torch.autocast("cpu"), in_float64])
def test_other_circumstances_meet_the_guard(served, circumstance):
    fast, model, x = served
    with circumstance(), pytest.raises(fast.Unverified):
        model(x, 2.0)


def test_a_tangent_and_a_tracer_meet_the_guard(served):
    fast, model, x = served
    with forward_ad.dual_level(), pytest.raises(fast.Unverified, match="tangents"):
        model(forward_ad.make_dual(x, x.clone()), 2.0)
    with pytest.raises(fast.Unverified, match="TorchScript"):
        torch.jit.trace(lambda x: model(x, 2.0), x)


def test_where_the_key_cannot_be_built_calls_are_still_served():
    fast = imported(rendered(ANY_SIZE).replace("#include <ATen/autocast_mode.h>", "#include <missing.h>"))
    model, x = fast.ModelNew(16).eval().requires_grad_(False), torch.randn(4, 16)
    for _ in range(2):
        torch.testing.assert_close(model(x, 2.0), torch.relu(model.linear(x) * 2))
    assert fast.stats(model)[""]["served"] == 2 and not model._exports[0].pool.repeats
