"""What a captured task keeps of the values of real inputs, and what it must not."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import kernelagent
from kernelagent.tasks.files import read_task

LENGTHS = torch.tensor([40, 20, 31, 26])
PADDED = torch.arange(40) >= LENGTHS[:, None]
FUTURE = torch.ones(40, 40, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def drawn(module, *inputs):
    return runpy.run_path(str(kernelagent.capture(module, "", inputs, "task.py", force=True)))["get_inputs"]()


def like(tensor):
    [result] = drawn(nn.Identity(), tensor)
    assert (result.shape, result.dtype, result.stride()) == (tensor.shape, tensor.dtype, tensor.stride())
    return result


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32])
@pytest.mark.parametrize("sentinels", [[-100], [-1], [255], [-200, -100]])
def test_a_sentinel_is_kept_and_does_not_widen_the_range(sentinels, dtype):
    labels = torch.randint(10, (2000,))
    for sentinel in sentinels:
        labels[torch.rand(2000) < 0.3] = sentinel
    result = like(labels.to(dtype))
    assert set(result.tolist()) == {*range(10), *sentinels}
    assert (result == sentinels[-1]).float().mean() == pytest.approx(0.3, abs=0.05)


def test_the_modules_own_ignored_label_is_a_sentinel():
    _, labels = drawn(nn.CrossEntropyLoss(ignore_index=37), torch.randn(200, 3), torch.tensor([0, 1, 2, 37] * 50))
    assert set(labels.tolist()) == {0, 1, 2, 37}


def test_signed_integers_have_no_sentinel():
    assert len(like(torch.randint(-128, 128, (9000,), dtype=torch.int8)).unique()) == 256


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fill", [-torch.inf, "lowest", -1e4, -100])
def test_a_causal_mask_keeps_its_pattern_and_its_fill(fill, dtype):
    fill = torch.finfo(dtype).min if fill == "lowest" else fill
    mask = torch.zeros(40, 40, dtype=dtype).masked_fill(FUTURE, fill).expand(4, 1, 40, 40)
    assert torch.equal(like(mask), mask)


@pytest.mark.parametrize(
    "mask", [FUTURE, ~FUTURE, FUTURE[30:], (~FUTURE).triu(-7), (~FUTURE).half(), FUTURE.t().contiguous().t()]
)
def test_causal_masks_of_other_forms(mask):
    assert torch.equal(like(mask), mask)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    ("written", "padded"),
    [
        (lambda mask: mask, lambda mask: mask),
        (lambda mask: (~mask).long(), lambda mask: mask == 0),
        (lambda mask: (~mask)[..., None].half(), lambda mask: mask[..., 0] == 0),
        (lambda mask: (mask.bfloat16() * -1e4)[:, None, None], lambda mask: mask[:, 0, 0] < -9000),
        (lambda mask: torch.randint(500, mask.shape).masked_fill(mask, -100), lambda labels: labels == -100),
    ],
)
def test_padding_stays_on_its_side(written, padded, left):
    result = padded(like(written(PADDED.flip(-1) if left else PADDED)))
    result = result.flip(-1) if left else result
    assert torch.equal(result, result.sort().values) and not result[:, 0].any()
    assert result.float().mean() == pytest.approx(float(PADDED.float().mean()), abs=0.05)


@pytest.mark.parametrize("padded", [PADDED, PADDED[1:]])
def test_a_causal_mask_with_padding_leaves_each_query_a_key(padded):
    hidden = FUTURE | padded.flip(-1)[:, None, None]
    result = like(torch.zeros(hidden.shape).half().masked_fill(hidden, -65504)) == -65504
    assert result[..., FUTURE].all() and result[:, 0, -1, 0].any() and not result.all(-1).any()
    assert "window=" not in Path("task.py").read_text().partition("def get_inputs")[2]


@pytest.mark.parametrize("fill", [-torch.inf, torch.inf, torch.finfo(torch.float32).min, -1e9])
def test_masked_scores_keep_their_mask_and_their_own_scale(fill):
    result = like((torch.randn(64, 256) * 3).masked_fill(torch.rand(64, 256) < 0.4, fill))
    assert (result == fill).float().mean() == pytest.approx(0.4, abs=0.03)
    assert result[result != fill].std() == pytest.approx(3, rel=0.1)


def test_one_massive_activation_is_no_mask():
    x = torch.randn(64, 256)
    x[0, 0] = -12000
    assert like(x).min() > -1000


def test_no_label_falls_on_a_masked_logit():
    labels, module = torch.randint(90, (200,)), nn.CrossEntropyLoss()
    anywhere = (torch.rand(200, 100) < 0.5).scatter(1, labels[:, None], False)
    for masked, kept in ((torch.arange(100) >= 90, True), (anywhere, False)):
        inputs = drawn(module, torch.randn(200, 100).masked_fill(masked, -torch.inf), labels)
        assert module(*inputs).isfinite() and inputs[0].isinf().any() == kept


@pytest.mark.parametrize(("mean", "spread"), [(1000, 1), (-300, 0.5), (5, 2), (0, 0.02)])
def test_mean_and_spread(mean, spread):
    result = like(torch.randn(64, 256) * spread + mean)
    assert result.mean() == pytest.approx(mean, abs=0.05 * (abs(mean) + spread))
    assert result.std() == pytest.approx(spread, rel=0.1)


def test_one_sign_is_kept():
    assert like(torch.randn(64, 256).log_softmax(-1).exp()).min() >= 0
    assert like(-torch.randn(64, 256).exp()).max() <= 0


@pytest.mark.parametrize("dims", [(3,), (2, 3), (0, 2, 3), (0, 1, 2)])
def test_rows_and_channels_keep_means_of_their_own(dims):
    x = torch.randn(4, 32, 8, 32).contiguous(memory_format=torch.channels_last)
    result = like(x.add_(torch.randn_like(x.mean(dims, keepdim=True)) * 200))
    assert result.std(dims).mean() == pytest.approx(1, rel=0.2)
    assert result.mean(dims).std() == pytest.approx(200, rel=0.5)


def test_none_of_the_values_reaches_the_task():
    private = [
        torch.tensor([48213, 90417, 90417, 90417, 90417, 7]),
        torch.tensor([-73519, 3, 5]),
        torch.tensor(31337),
        torch.tensor(2718.28),
        torch.full((8, 8), 4711.25),
        torch.randn(8, 8) * 0.01 + 86753,
        torch.zeros(40, 40).masked_fill(FUTURE, -123456.0),
    ]
    drawn(nn.Identity(), private)
    text = Path("task.py").read_text().partition("def get_inputs")[2]
    assert max(len(number.replace(".", "").strip("0")) for number in re.findall(r"\d[\d.]*", text)) == 2


def test_a_loss_with_ignored_labels_qualifies(evaluator):
    labels = torch.randint(50, (4, 40)).masked_fill(PADDED, -100).flatten()
    drawn(nn.CrossEntropyLoss(), torch.randn(160, 50) + 100, labels)
    task = read_task(Path("task.py"))
    preparation = evaluator.prepare(task)
    evaluator.release(task)
    assert preparation.refusal is None
