"""What a time holds, and what it is set against. Sleeps make the orders plain; no test asserts a speed."""

import threading

import pytest
from trials import LEAKY, SCALAR_INDUCTOR, assert_verdict, candidate, judge, task

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import Rival, new_seed
from kernelagent.sandbox.judge.timing import estimates
from kernelagent.sandbox.judge.timing.autotuning import SharedLease
from kernelagent.sandbox.judge.timing.estimates import Round
from kernelagent.schema.baselines import fastest, up_to
from kernelagent.schema.settings import JudgeSettings

VIEWS = task("y = F.leaky_relu(x, 0.125)\nreturn y, y.clone(), x[:, :5], x.clone()")
LINEAR = {"init": "self.fc = nn.Linear(256, 256)", "inputs": "torch.randn(64, 256)"}


def rounds(**milliseconds):
    return [Round({name.replace("_", "+"): ms for name, ms in milliseconds.items()}, 0)] * 20


def test_each_level_includes_those_before_it_and_tf32_is_never_the_best():
    eager, both, best = ({each.name for each in up_to(level)} for level in ("eager", "both", "best"))
    assert eager == {"eager", "eager+graph", "eager+tf32", "eager+tf32+graph"}
    assert both - eager == {"compile", "compile+graph"}
    assert {"max-autotune+graph", "compile+tf32", "max-autotune+tf32+graph"} <= best - both
    times = {"eager": 3, "eager+graph": 2, "eager+tf32": 1}
    assert (fastest(times), fastest(times, tf32=True)) == ("eager+graph", "eager+tf32")


@pytest.mark.parametrize(("graph_ms", "best", "tf32", "over_rival"), [(1, 3, 0.5, 2), (8, 0.75, 0.125, 0.5)])
def test_the_better_of_call_and_replay_meets_the_best_baseline(graph_ms, best, tf32, over_rival):
    calls = rounds(candidate=4, eager=12, compile=8)
    later = rounds(candidate=graph_ms, compile_graph=3, eager_tf32=0.5, rival=2)
    verdict = estimates.verdict([estimates.measured({}, calls, later, replayed=True, has_tf32=True)])
    assert (verdict.time_ms, verdict.graph_ms, verdict.timing.baseline) == (4, graph_ms, "compile+graph")
    assert dict(verdict.speedup) == {"eager": 3, "compile": 2, "best": best, "tf32": tf32}
    assert (verdict.timing.speedup, verdict.matches[0].speedup) == (best, over_rival)


def test_a_plain_baseline_that_beats_the_chosen_one_is_the_headline():
    calls, later = rounds(candidate=4, eager=12, compile=2), rounds(candidate=1, eager_graph=3)
    timing = estimates.measured({}, calls, later, replayed=True, has_tf32=False).timing
    assert (timing.timing.baseline, timing.speedup.best, timing.speedup.tf32) == ("compile", 2, None)


def test_the_lease_is_not_given_up_during_a_measurement():
    asked = []
    lease = SharedLease(asked.append)
    with lease.held():
        compiler = threading.Thread(target=lease.give_up)
        compiler.start()
        compiler.join()
    assert asked == []
    lease.give_up()
    lease.give_up()
    with lease.held():
        assert asked == [False, True]


def test_the_slow_baselines_come_only_when_asked_for():
    leaky = task("return F.leaky_relu(x, 0.125)", top=SCALAR_INDUCTOR)
    with LocalEvaluator("cpu", JudgeSettings(baseline="best")) as evaluator:
        assert set(evaluator.prepare(leaky).baselines_ms) == {"eager", "compile"}
        assert not evaluator.autotune(leaky, wait=False).autotuned
        preparation = evaluator.autotune(leaky)
        assert preparation.autotuned and set(preparation.baselines_ms) == {"eager", "compile", "max-autotune"}
        verdict = judge(evaluator, leaky, "return leaky(x)")
        handle = evaluator._judge(leaky)
        trace = handle.trace("max-autotune", {})
        assert trace.baseline == "max-autotune" and trace.kernels and not handle.is_alive
    assert preparation.best_baseline in verdict.timing.baselines_ms and verdict.graph_ms is None
    assert 0 < verdict.timing.speedup == verdict.speedup.best <= min(verdict.speedup.eager, verdict.speedup.compile)


def test_other_strides_pay_for_a_copy(either):
    verdict = judge(either, LEAKY, "return leaky(x).T.contiguous().T")
    assert_verdict(verdict, "ok", "includes a copy")
    assert verdict.timing.restrided and not judge(either, LEAKY, "return leaky(x)").timing.restrided


def test_a_slow_path_for_signed_inputs_is_what_is_timed_also_as_a_rival(either):
    forward = "time.sleep(0.03 * bool(x.min() < 0))\nreturn leaky(x)"
    slow = judge(either, LEAKY, forward)
    assert_verdict(slow, "ok", "slower on signed inputs")
    assert slow.timing.signed and slow.time_ms >= 30
    rival = Rival(source=candidate(forward, kind=either.machine.kind), verdict=slow)
    steady = candidate("time.sleep(0.005)\nx[0, 0].item()\nreturn leaky(x)", kind=either.machine.kind)
    assert either.evaluate(LEAKY, steady, new_seed(), quick=True, rival=rival).matches[0].low > 1


def test_a_rival_that_fails_is_not_the_candidates_fault(either):
    source = candidate("return leaky(x)", kind=either.machine.kind)
    rival = Rival(
        source=source.replace("return leaky(x)", "os._exit(3)"), verdict=judge(either, LEAKY, "return leaky(x)")
    )
    verdict = either.evaluate(LEAKY, source, new_seed(), quick=True, rival=rival)
    assert (verdict.status, verdict.matches) == ("ok", [])


@pytest.mark.parametrize(
    ("outputs", "shares"),
    [
        ("y, y.clone(), x[:, :5], x", "output[3] shares memory with input tensor 0"),
        ("y, y, x[:, :5], x.clone()", "output[1] shares memory with output[0]"),
        ("*torch.stack([y, y], -1).unbind(-1), x[:, :5], x.clone()", None),
    ],
)
def test_an_output_shares_memory_only_where_the_references_does(either, outputs, shares):
    verdict = judge(either, VIEWS, f"y = leaky(x)\nreturn {outputs}")
    assert_verdict(verdict, "rejected" if shares else "ok", shares or "")


@pytest.mark.parametrize(
    ("second", "shares"), [("self.w.data, torch.zeros(3)", "a weight"), ("self.w.clone(), ZEROS", "an earlier call")]
)
def test_a_weight_or_a_kept_constant_is_no_output(evaluator, second, shares):
    init = "self.w = nn.Parameter(torch.randn(3))"
    copies = task("return F.leaky_relu(x, 0.125), self.w.clone(), torch.zeros(3)", init=init)
    verdict = judge(evaluator, copies, f"return leaky(x), {second}", init=init, top="ZEROS = torch.zeros(3)")
    assert_verdict(verdict, "rejected", shares)


@pytest.mark.gpu
def test_a_candidate_and_its_rival_are_replayed_against_graphs_and_tf32(gpu_evaluator):
    linear = task("return F.leaky_relu(self.fc(x), 0.125)", **LINEAR)
    source = candidate("return leaky(self.fc(x))", init=LINEAR["init"], kind="cuda")
    assert set(gpu_evaluator.prepare(linear).baselines_ms) == {each.name for each in up_to("eager")}
    first = gpu_evaluator.evaluate(linear, source, new_seed(), quick=True)
    assert_verdict(first, "ok", "replayed as a CUDA graph")
    assert first.graph_ms and first.speedup.tf32 <= first.speedup.best
    assert gpu_evaluator.evaluate(linear, source, new_seed(), rival=Rival(source=source, verdict=first)).matches


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("forward", "obstacle"),
    [
        ("x[0, 0].item()\nreturn leaky(x)", "waits for the device"),
        ("with torch.cuda.stream(torch.cuda.default_stream()):\n    return leaky(x)", ""),
        ("y = leaky(x)\ntorch.cuda.synchronize()\nreturn y", ""),
        ("return F.leaky_relu(x, 0.125) if torch.cuda.is_current_stream_capturing() else leaky(x)", "its extension"),
        ("torch.cuda.is_current_stream_capturing() and os._exit(3)\nreturn leaky(x)", "status 3"),
    ],
)
def test_what_cannot_be_replayed_is_still_correct(gpu_evaluator, forward, obstacle):
    verdict = judge(gpu_evaluator, LEAKY, forward)
    assert_verdict(verdict, "ok", "cannot be replayed")
    assert verdict.graph_ms is None and obstacle in verdict.message and verdict.speedup.best


@pytest.mark.gpu
def test_a_launch_that_the_graph_misses_is_found_out(gpu_evaluator):
    zeroed = task("y = F.leaky_relu(x, 0.125)\ny[0, :1].zero_()\nreturn y")
    verdict = judge(gpu_evaluator, zeroed, "y = leaky(x)\next.poke(y, 0)\nreturn y")
    assert_verdict(verdict, "ok", "not launched on the current stream")
    assert verdict.graph_ms is None


@pytest.mark.gpu
@pytest.mark.parametrize("waits", ["x.sum().item()", "torch.cuda.synchronize()"])
def test_a_reference_that_cannot_be_captured_still_qualifies(gpu_evaluator, waits):
    waiting = task(f"y = F.leaky_relu(x, 0.125)\n{waits}\nreturn y")
    preparation = gpu_evaluator.prepare(waiting)
    assert list(preparation.baselines_ms) == ["eager"] and "CUDA graph is left out" in " ".join(preparation.notes)
    assert judge(gpu_evaluator, waiting, "return leaky(x)").graph_ms
