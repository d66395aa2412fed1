"""Verdicts on a forward and a backward pass."""

import pytest
from trials import assert_verdict, judge, task

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.schema.settings import JudgeSettings

FEW = "SKIP_VARIANTS = ['signed', 'large', 'ties']\n"
GAIN = {
    "init": "self.gain = nn.Parameter(torch.ones(24))\nself.base = nn.Parameter(torch.ones(24), requires_grad=False)",
    "arguments": "x, shift",
}
SQUARE = task(
    "return x * x * self.gain + shift * self.base",
    "torch.randn(16, 24), torch.randn(24)",
    top=FEW + "NO_GRADIENT = [1]",
    **GAIN,
)
FUNCTION = """
import sys
KEPT = {{}}
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, shift, base):
        ext.touch()
        ctx.save_for_backward(x, gain)
        {forward}
        return x * x * gain + shift * base
    @staticmethod
    def backward(ctx, up):
        x, gain = ctx.saved_tensors
        {before}
        dx, dgain = 2 * up * x * gain, (up * x * x).sum(0)
        {after}
        return dx, dgain, None, None
"""
APPLY = "return Square.apply(x, self.gain, shift, self.base)"
PEEK = """frame = sys._getframe()
        while "upstream" not in frame.f_locals: frame = frame.f_back
        ctx.up = frame.f_locals["upstream"]["output"].clone()"""
FAULTS = {
    "a factor": ({"after": "dx = dx * 1.001"}, "wrong", "gradient of inputs[0] has a relative error"),
    "no gradient": ({"after": "dgain = None"}, "wrong", "gradient of gain is missing"),
    "spoils upstream": ({"after": "up.mul_(2)"}, "rejected", "the upstream gradient of output"),
    "reads upstream early": ({"forward": PEEK, "before": "up = ctx.up"}, "wrong", "after forward has returned"),
    "ignores strides": (
        {"before": "up = up.as_strided(up.shape, (24, 1)) if all(up.stride()) else up"},
        "wrong",
        "not contiguous",
    ),
    "keeps the last": ({"forward": "KEPT['x'] = x", "before": "x = KEPT['x']"}, "wrong", "two forward passes"),
    "adds .grad": ({"after": "dgain += 0 if gain.grad is None else gain.grad"}, "wrong", "add up in .grad"),
    "needs both": ({"after": "dx = dx * ctx.needs_input_grad[1]"}, "wrong", "no gradient is needed for gain"),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def trainer(request, environment):
    with LocalEvaluator(request.param, JudgeSettings(baseline="eager", backward=True)) as evaluator:
        yield evaluator


def square(trainer, apply=APPLY, forward="", before="", after=""):
    return judge(trainer, SQUARE, apply, top=FUNCTION.format(forward=forward, before=before, after=after), **GAIN)


def test_one_function_is_a_drop_in(trainer):
    preparation, verdict = trainer.prepare(SQUARE), square(trainer)
    assert (preparation.gradients, preparation.upstream) == (["inputs[0]", "gain"], ["output"])
    assert [(value.name, value.shape) for value in preparation.saved] == [("Mul", [16, 24])]
    assert (verdict.status, verdict.drop_in) == ("ok", True), verdict.message
    if trainer.machine.kind == "cuda":
        assert verdict.graph_ms and min(verdict.peak_bytes, verdict.baselines_peak_bytes["eager"]) > 2 * 16 * 24 * 4


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_the_gradients_is_named(trainer, fault):
    parts, status, mentions = FAULTS[fault]
    assert_verdict(square(trainer, **parts), status, mentions)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [({"apply": APPLY.replace("shift,", "shift * 1,")}, "runs mul outside"), ({"forward": "ctx.x = [x]"}, "ctx)['x']")],
)
def test_work_or_tensors_outside_the_function_are_no_drop_in(trainer, parts, cause):
    verdict = square(trainer, **parts)
    assert_verdict(verdict, "ok", cause)
    assert verdict.lacks == ["function"]


def test_autocast_running_statistics_and_a_gradient_that_is_zero(trainer):
    layers = {"init": "self.fc, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)"}
    normed = task(
        "return self.norm(self.fc(x)).float()", "torch.randn(64, 16)", top=FEW + "AUTOCAST = torch.bfloat16", **layers
    )
    preparation = trainer.prepare(normed)
    assert (preparation.autocast, preparation.written[0]) == ("bfloat16", "norm.running_mean"), preparation.refusal
    forward = "ext.touch(); assert torch.is_autocast_enabled(x.device.type); {}\nreturn self.norm(self.fc(x).float())"
    assert_verdict(judge(trainer, normed, forward.format(""), **layers), "ok")
    stale = forward.format("self.norm.momentum = 0")
    assert_verdict(judge(trainer, normed, stale, **layers), "wrong", "self.norm.running_mean after the call")


@pytest.mark.parametrize(
    ("forward", "top", "cause"),
    [
        ("return F.dropout(x, 0.5, self.training)", "", "set its probability to 0"),
        ("return x.argmax(1)", "", "leave out --backward"),
        ("return x.relu_()", "", "list it in NO_GRADIENT"),
        ("return x * 2", "NO_GRADIENT = [1]", "NO_GRADIENT must be"),
        ("return x * 2", "AUTOCAST = 'bf16'", "AUTOCAST must be"),
    ],
)
def test_a_task_that_cannot_be_trained_is_refused(trainer, forward, top, cause):
    assert cause in trainer.prepare(task(forward, "torch.randn(8, 8)", top=top)).refusal
