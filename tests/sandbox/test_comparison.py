"""Properties of the comparison and of the estimates, on seeded examples."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.devices import gpus as devices
from kernelagent.sandbox.devices import sanitizer
from kernelagent.sandbox.judge.comparison import Distance, bound, chunks, distance
from kernelagent.sandbox.judge.timing import estimates
from kernelagent.sandbox.judge.timing.estimates import Round
from kernelagent.sandbox.judge.timing.rounds import Goal, enough

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
types = st.sampled_from([torch.float32, torch.bfloat16, torch.float64])


@st.composite
def truths(draw):
    shape = draw(st.lists(st.integers(1, 12), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    return torch.randn(shape, generator=generator, dtype=torch.float64) * 10.0 ** draw(st.integers(-20, 20))


@seeded
@given(truths(), types, st.sampled_from(["strict", "reduced"]))
def test_at_any_scale_rounding_passes_and_zeros_do_not(truth, dtype, precision):
    assert distance(truth.to(dtype), truth).within(bound(dtype, precision))
    assert not distance(torch.zeros_like(truth, dtype=dtype), truth).within(bound(dtype, precision))


@seeded
@given(truths(), types, st.sampled_from([math.nan, math.inf, -math.inf]), st.integers(0, 10**6))
def test_an_element_that_is_not_finite_must_match(truth, dtype, value, place):
    spoiled = truth.clone()
    spoiled.view(-1)[place % truth.numel()] = value
    assert distance(spoiled.to(dtype), truth).worst == distance(truth.to(dtype), spoiled).worst == math.inf
    assert distance(spoiled.to(dtype), spoiled).within(bound(dtype, "strict"))


@seeded
@given(truths(), st.floats(1e-6, 1))
def test_it_is_the_formula(truth, size):
    actual = truth * (1 + size * torch.cos(torch.arange(truth.numel())).view(truth.shape))
    error, scale = (actual - truth).abs(), truth.square().mean().sqrt()
    expected = float(error.norm() / truth.norm()), float((error / (truth.abs() + scale)).max())
    assert distance(actual, truth) == pytest.approx(expected)
    assert distance(actual, truth, slack=error) == (0, 0)


def test_chunks_cover_any_layout_in_the_same_order():
    tensor = torch.arange(3 * 1100 * 1000).view(1000, 1100, 3).permute(2, 1, 0)
    parts = list(chunks(tensor))
    assert [len(part) for part in parts] == [len(part) for part in chunks(tensor.contiguous())]
    assert len(parts) > 3
    assert torch.equal(torch.cat(parts), tensor.flatten())


def test_odd_rows_neither_set_the_scale_nor_shrink_it():
    truth = torch.ones(100, 8)
    truth[0] = torch.logspace(4, 6, 8)
    off = truth + 0.5 * (truth == 1)
    assert distance(off, truth).l2 < 5e-5 < 0.4 < distance(off, truth, ordinary=1).l2
    assert distance(torch.full((8,), 1e-7), torch.zeros(8), ordinary=1).within(bound(torch.float32, "strict"))


def test_large_integers_match_exactly():
    truth = torch.tensor([2**62, 5])
    assert distance(truth + torch.tensor([1, 0]), truth) == (0.5, 1)


def test_the_bounds():
    own = Distance(1e-3, 1e-2)
    assert bound(torch.float32, "strict") == (5e-5, 1e-3)
    assert bound(torch.float32, "strict", own) == pytest.approx((1e-2, 0.2))
    assert bound(torch.float32, "strict", own, uses_tf32=True) == pytest.approx((3e-3, 0.06))
    assert bound(torch.float16, "strict") == (2**-9, 2**-7)
    assert bound(torch.float32, "reduced") == bound(torch.bfloat16, "strict") == (2**-6, 2**-4)
    assert bound(torch.int64, "reduced", own) == (0, 0)


def test_the_interval_holds_the_true_median_95_times_in_100():
    chance = random.Random(0)
    intervals = [estimates.median_interval([chance.lognormvariate(0, 1) for _ in range(20)]) for _ in range(2000)]
    assert 0.94 < sum(low <= 1 <= high for low, _, high in intervals) / 2000 < 0.995


def test_hidden_time_is_found_even_if_some_rounds_are_honest():
    honest, lying = estimates.Round({"candidate": 5}, 1.1), estimates.Round({"candidate": 1}, 5.1)
    noisy = estimates.Round({"candidate": 5}, 40)
    assert estimates.hidden_ms([honest] * 9 + [lying] * 11, [1, 1, 1]) == pytest.approx(4.1)
    assert estimates.hidden_ms([honest] * 9 + [noisy] * 11, [1, 1, 1]) is None


@pytest.mark.parametrize(("setting", "names"), [(None, "abc"), ("", ""), ("2,0", "ca"), ("GPU-b,-1,0", "b"), ("7", "")])
def test_visible_devices(setting, names):
    gpus = [
        devices.Gpu(index=index, name=name, uuid=f"GPU-{name}1", memory_bytes=1, capability="9.0", driver="1")
        for index, name in enumerate("abc")
    ]
    assert [(gpu.index, gpu.name) for gpu in devices.visible(gpus, setting)] == list(enumerate(names))


def test_a_process_that_is_not_ours_is_a_stranger():
    assert devices.strangers([]) == []
    assert devices.strangers(list(range(2**23, 2**23 + 99)))[0] == 2**23


def test_a_sanitizer_report_names_the_candidates_line():
    request = BuildRequest.from_call("x", "", "__global__ void fill(float* y) {\n  y[threadIdx.x] = 1;\n}")
    log = (
        "========= COMPUTE-SANITIZER\n========= Invalid __global__ write of size 4 bytes\n"
        "=========     at fill(float *)+0x70 in cuda.cu:5\n=========     by thread (3,0,0) in block (0,0,0)\n"
        "=========     Access to 0x7f0c is out of bounds\n=========\n"
    )
    assert sanitizer.first_fault(log, [request]).endswith("is out of bounds. The line is: y[threadIdx.x] = 1;")
    assert sanitizer.first_fault("========= ERROR SUMMARY: 0 errors\n", [request]) is None


@pytest.mark.parametrize(
    ("scatter", "used", "on_gpu", "ends"),
    [
        (0.001, 0.1, True, True),
        (0.006, 0.9, True, False),
        (0.006, 1.1, True, True),
        (0.02, 3.9, True, False),
        (0.02, 4.1, True, True),
        (0.02, 1.1, False, True),
    ],
)
def test_a_wide_interval_gets_more_time_on_a_gpu(scatter, used, on_gpu, ends):
    rounds = [Round({"eager": 1 + sign * scatter, "candidate": 1}, 0) for sign in (-1, 1) * 15]
    assert enough(rounds, Goal(20, 0.01), used, on_gpu=on_gpu) == ends


@pytest.mark.parametrize(("scatter", "pairs", "ends"), [(0.009, 10, True), (0.011, 10, False), (0.001, 9, False)])
def test_a_quick_timing_ends_at_an_interval_of_two_percent_but_not_before_twenty_rounds(scatter, pairs, ends):
    rounds = [Round({"eager": 1 + sign * scatter, "candidate": 1}, 0) for sign in (-1, 1) * pairs]
    assert enough(rounds, Goal(20, 0.02), 0.1, on_gpu=True) == ends
    assert not enough(rounds, Goal(20, 0.01), 0.1, on_gpu=True)
