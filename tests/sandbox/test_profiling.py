from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
from sample_runs import verdict
from trials import LEAKY, candidate, task

from kernelagent.sandbox.devices import metrics
from kernelagent.sandbox.devices.candidate_builds import CandidateBuilds
from kernelagent.sandbox.devices.tracer import Tracer
from kernelagent.sandbox.harness.tracing import launched
from kernelagent.sandbox.judge.timing import work
from kernelagent.sandbox.profiling.messages import Examination, Traced
from kernelagent.sandbox.toolchain import find_toolchain
from kernelagent.schema.floor import share_of_floor
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.profile import Floor, Kernel, Profile, Rates, Trace
from kernelagent.schema.verdict import Verdict

BLOCK = task(
    """
    x = self.conv(self.table(ids).transpose(1, 2)).transpose(1, 2).relu().relu()
    heads = x.reshape(4, 2, 32, 8).contiguous()
    return self.linear(F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).reshape(4, 32, 16))
    """,
    init="""
    self.table, self.conv = nn.Embedding(100_000, 16), nn.Conv1d(16, 16, 3, padding=1)
    self.linear, self.unused = nn.Linear(16, 48), nn.Linear(500, 500)
    """,
    inputs="torch.randint(100_000, (4, 32))",
    arguments="ids",
)


def test_the_profile_counts_what_a_call_must_do(either):
    profile = either.prepare(BLOCK).profile
    operators = {operator.name: operator for operator in profile.operators}
    convolution, attention, linear = 2 * 128 * 16 * 16 * 3, 4 * 2 * (2 * 2 * 32 * 32 * 8) // 2, 2 * 128 * 16 * 48
    assert operators["convolution"].flops == convolution
    assert operators["convolution"].arguments == "float32[4, 16, 32], float32[16, 16, 3], float32[16]"
    assert operators["relu"].calls == 2
    assert not {"transpose", "view", "t"} & operators.keys()
    assert profile.floor.flops == convolution + attention + linear
    # Only the rows that are looked up, and nothing of the layer that is never called.
    rows, weights, output = 128 * 16, (16 * 16 * 3 + 16) + (16 * 48 + 48), 128 * 48
    assert profile.floor.bytes == 128 * 8 + 4 * (rows + weights + output)
    assert [each.ms for each in profile.operators] == sorted((each.ms for each in profile.operators), reverse=True)
    either.release(BLOCK)


def test_tasks_share_the_rates_of_a_quiet_device(either):
    first, second = either.prepare(BLOCK), either.prepare(LEAKY)
    either.release(BLOCK)
    if any("Another program is using" in note for note in first.notes + second.notes):
        pytest.skip("another program was using the GPU, so its rates were not kept")
    assert first.profile.rates == second.profile.rates


@pytest.mark.parametrize(
    ("precision", "has_float8", "by_cudnn", "seconds"),
    [("strict", False, False, 3), ("strict", True, False, 2), ("strict", True, True, 1), ("reduced", True, False, 1)],
)
def test_the_floor_counts_the_cheapest_products_that_are_accurate_enough(precision, has_float8, by_cudnn, seconds):
    flops = {"float32": 50, "half": 600}
    rates = Rates(bytes_per_second=1, flops=flops, has_float8=has_float8, call_ms=0, cache_bytes=1)
    assert work.least_seconds(work.Arithmetic(600, by_cudnn=by_cudnn), precision, rates, tf32=True) == seconds


def test_a_trace_tells_the_candidates_code_from_the_librarys(either):
    source = candidate("return leaky(x).neg().neg()", kind=either.machine.kind)
    trace = either.trace(LEAKY, source)
    (own,) = [kernel for kernel in trace.kernels if kernel.own]
    assert sum(kernel.calls for kernel in trace.kernels if "neg" in kernel.name) == 2
    assert trace.busy_ms == pytest.approx(sum(kernel.ms for kernel in trace.kernels))
    if either.machine.kind == "cuda":
        assert (own.name, own.block, own.local_bytes) == ("leak_kernel", [128, 1, 1], 0)
        assert own.registers > 0
        if find_toolchain().ncu and not any("ERR_NVGPUCTRPERM" in note for note in trace.notes):
            assert 0 < own.metrics["achieved occupancy"] <= 100, trace.notes
    (reference,) = either.trace(LEAKY).kernels
    assert "leaky_relu" in reference.name and not reference.own


@pytest.mark.parametrize(("forward", "cause"), [("raise KeyError('gone')", "gone"), ("os._exit(7)", "7")])
def test_a_trace_that_fails_says_why(evaluator, forward, cause):
    trace = evaluator.trace(LEAKY, candidate(forward))
    assert not trace.kernels
    assert cause in trace.notes[0]


def test_launches_stay_apart_and_an_overlap_counts_once():
    def event(name, start, length):
        return {"cat": "kernel", "name": name, "ts": start, "dur": length}

    spin = event("at::cuda::(anonymous namespace)::spin_kernel(long)", 0, 9000)
    events = [spin, event("gemm", 14_000, 1000), event("gemm", 9000, 3000), event("early", 9500, 3000)]
    found = [(kernel.name, kernel.place, kernel.ms) for kernel in launched(events, {})]
    assert found == [("gemm", 0, 3), ("early", 1, 0.5), ("gemm", 2, 1)]
    (many,) = launched([event("step", 2000 * number, 1000) for number in range(40)], {})
    assert (many.calls, many.ms) == (40, 40)


def test_nsight_metrics_are_those_of_the_longest_launch():
    names = ["gpu__time_duration.sum", "lts__t_sector_hit_rate.pct", "sm__throughput.avg.pct_of_peak_sustained_elapsed"]
    rows = [["Kernel Name", *names], ["", "ns", "%", "%"], ["_Z1k", "12,000", "40.5", "n/a"], ["_Z1k", "900", "1", "2"]]
    log = "==PROF== Connected\n" + "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)
    assert metrics.read_log(log) == {"_Z1k": {"L2 hit rate": 40.5}}
    assert metrics.read_log("==ERROR== ERR_NVGPUCTRPERM - no permission") == {}


@pytest.mark.parametrize(("ms", "share"), [(20, 0.5), (9.5, 1), (4, 0.25), (0.5, 1)])
def test_a_candidate_that_cut_the_flops_is_held_to_the_bytes(ms, share):
    floor = Floor(bytes=1, flops=1, memory_ms=1, compute_ms=10, call_ms=0)
    rates = Rates(bytes_per_second=1, flops={}, call_ms=0, cache_bytes=1)
    preparation = Preparation(profile=Profile(operators=[], calls=0, busy_ms=0, floor=floor, rates=rates))
    assert share_of_floor(preparation, verdict(2 / ms)) == pytest.approx(share)
    assert share_of_floor(preparation, Verdict(status="wrong", message="")) is None


def test_nsight_compute_is_not_started_again_on_a_task_where_it_did_not_finish(evaluator, monkeypatch):
    judge, tracer = evaluator._judge(LEAKY), Tracer(Path("false"))
    builds = evaluator._build(judge, candidate("return leaky(x)"), stock=False)
    on_a_gpu = Traced(trace=Trace(kernels=[Kernel(name="k", calls=1, ms=1)], busy_ms=1), symbols={"k": "_Z1kv"})
    monkeypatch.setattr("kernelagent.sandbox.devices.tracer._ask", lambda *_: deepcopy(on_a_gpu))
    notes = [tracer.of_candidate(evaluator._tools(judge), judge.job, builds, {}).notes for _ in range(2)]
    assert notes == [["Nsight Compute gave no metrics: it did not finish."], []]


def test_a_tool_has_the_device_only_once_its_process_has_started(evaluator, tmp_path):
    judge = evaluator._judge(LEAKY)
    builds = CandidateBuilds(evaluator._builder, judge.job, candidate("return leaky(x)"), stock=False)
    builds.probe(evaluator._warm, evaluator._policy(judge))
    started, seen = tmp_path / "started", []

    @contextmanager
    def lease():
        seen.append(started.exists())
        yield

    command = ["sh", "-c", f'touch "{started}"; "$@"; echo "the tool says done"', "tool"]
    tools = replace(evaluator._tools(judge), lease=lease)
    log = tools.run(builds, Examination(command=command), 60)
    assert seen == [True]
    assert log.returned and log.text.endswith("the tool says done\n")
    assert not tools.run(builds, Examination(command=["false"]), 60).returned
