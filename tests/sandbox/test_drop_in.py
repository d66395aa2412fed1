"""Each property of a drop-in is found by experiment, and lacking one is no refusal."""

import pytest
from trials import LEAKY, SCALAR_INDUCTOR, assert_verdict, candidate, judge, task

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import new_seed
from kernelagent.schema.settings import JudgeSettings

INIT = "self.fc, self.kept = nn.Linear(48, 48), None"
LINEAR = task("return F.leaky_relu(self.fc(x), 0.125)", "torch.randn(16, 48)", INIT)
KEEPS = "self.kept = {} if self.kept is None else self.kept\nreturn leaky(F.linear(x, self.kept, self.fc.bias))"
BY_KEY = """
    if self.kept is None or self.kept[0] != (key := {key}):
        self.kept = {key}, self.fc.weight.clone()
    return leaky(F.linear(x, self.kept[1], self.fc.bias))
"""
CASES = {
    "reads them": ("return leaky(self.fc(x))", []),
    "keeps a constant": (
        "self.kept = torch.ones(48).to(x) if self.kept is None else self.kept\nreturn leaky(self.fc(x)) * self.kept",
        [],
    ),
    "keeps a copy": (KEEPS.format("self.fc.weight.clone()"), ["weights"]),
    "keeps a view": (KEEPS.format("self.fc.weight.data[:]"), ["weights"]),
    "watches versions": (BY_KEY.format(key="(self.fc.weight._version, self.fc.weight.data_ptr())"), ["weights"]),
    "keeps a global": ("return leaky(FIRST.setdefault('fc', self.fc)(x))", ["instances"]),
    "hides a NaN": ("return leaky(self.fc(x).nan_to_num(0, torch.inf, -torch.inf))", ["nan"]),
    "dies of a NaN": ("x.isnan().any() and os._exit(3)\nreturn leaky(self.fc(x))", ["nan"]),
}


@pytest.mark.parametrize("case", CASES)
def test_what_a_candidate_lacks(either, case):
    forward, lacks = CASES[case]
    verdict = judge(either, LINEAR, forward, init=INIT, top="FIRST = {}")
    assert_verdict(verdict, "ok", "no drop-in" if lacks else "")
    waits = ["capture"] * (case == "dies of a NaN" and either.machine.kind == "cuda")
    assert (verdict.lacks, verdict.drop_in) == (lacks + waits, not lacks)


def test_a_nan_need_not_show_from_under_a_mask(evaluator):
    masked = {"arguments": "x, mask"}
    reference = task("return x * mask", "torch.randn(16, 48), torch.rand(16, 48) > 0.9", **masked)
    verdict = judge(evaluator, reference, "ext.touch()\nreturn torch.where(mask, x, 0 * x.nan_to_num())", **masked)
    assert (verdict.status, verdict.drop_in) == ("ok", True)


def test_each_input_has_to_show_its_nan(evaluator):
    pair = {"arguments": "x, y"}
    reference = task("return x + y", "torch.randn(16, 48), torch.randn(16, 48)", **pair)
    verdict = judge(evaluator, reference, "ext.touch()\nreturn x + y.nan_to_num(0, torch.inf, -torch.inf)", **pair)
    assert_verdict(verdict, "ok", "NaN in input tensor 1")


def test_frozen_weights_allow_packing_and_give_the_baselines_freezing():
    linear = task("return F.leaky_relu(self.fc(x), 0.125)", "torch.randn(16, 48)", INIT, top=SCALAR_INDUCTOR)
    with LocalEvaluator("cpu", JudgeSettings(frozen_weights=True)) as evaluator:
        assert set(evaluator.prepare(linear).baselines_ms) == {"eager", "compile", "frozen"}
        verdict = judge(evaluator, linear, CASES["keeps a copy"][0], init=INIT)
    assert (verdict.drop_in, verdict.lacks) == (True, ["weights"]) and "no drop-in" not in verdict.message


def test_every_size_finds_a_fault_at_one_length(evaluator):
    sized = task(
        "return F.leaky_relu(x, 0.125)", "torch.randn(n, 8)", top="SIZES = [{'n': 8}, {'n': 64}]", keywords="n=8"
    )
    source = candidate("return leaky(x) + (len(x) == 42)")
    assert_verdict(evaluator.evaluate(sized, source, new_seed(), every_size=True), "wrong", "n=42")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("forward", "lacks"),
    [
        ("x[0, 0].item()\nreturn leaky(x)", ["capture"]),
        ("with torch.cuda.stream(torch.cuda.default_stream()):\n    return leaky(x)", ["stream", "capture"]),
    ],
)
def test_streams_and_capture(gpu_evaluator, forward, lacks):
    verdict = judge(gpu_evaluator, LEAKY, forward)
    assert (verdict.status, verdict.drop_in, verdict.lacks) == ("ok", False, lacks), verdict.message
