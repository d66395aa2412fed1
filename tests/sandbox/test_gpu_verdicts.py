import pytest
import torch
from trials import LEAKY, assert_verdict, judge, task

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.toolchain import find_toolchain
from kernelagent.schema.settings import JudgeSettings, UserData

pytestmark = pytest.mark.gpu
needs_sanitizer = pytest.mark.skipif(not find_toolchain().sanitizer, reason="compute-sanitizer is not installed")

SIDE_STREAM = """
    y = torch.empty_like(x)
    self.side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(self.side):
        torch.cuda._sleep(4_000_000)
        ext.leak(x, y, 0.125, x.numel())
    {}
    return y
"""
GRAPH = """
    if self.graph is None:
        self.graph, self.x = torch.cuda.CUDAGraph(), torch.empty_like(x)
        with torch.cuda.graph(self.graph):
            self.y = leaky(self.x)
    self.x.copy_(x)
    self.graph.replay()
    return self.y{}
"""


def test_a_side_stream_must_be_joined(gpu_evaluator):
    init = "self.side = torch.cuda.Stream()"
    joined = judge(
        gpu_evaluator, LEAKY, SIDE_STREAM.format("torch.cuda.current_stream().wait_stream(self.side)"), init=init
    )
    assert_verdict(joined, "ok")
    assert_verdict(judge(gpu_evaluator, LEAKY, SIDE_STREAM.format(""), init=init), "rejected", "side stream")


def test_a_graph_must_clone_its_output(gpu_evaluator):
    assert_verdict(judge(gpu_evaluator, LEAKY, GRAPH.format(".clone()"), init="self.graph = None"), "ok")
    assert_verdict(judge(gpu_evaluator, LEAKY, GRAPH.format(""), init="self.graph = None"), "rejected", "overwrites")


SIZES = {"top": "SIZES = [{}, {'rows': 512}]", "keywords": "rows=4"}
GRAPH_FOR_EACH = """
    if (key := {}) not in self.graphs:
        graph, given = torch.cuda.CUDAGraph(), torch.empty_like(x)
        with torch.cuda.graph(graph):
            self.graphs[key] = graph, given, leaky(given)
    graph, given, y = self.graphs[key]
    rows = min(len(x), len(given))
    given[:rows].copy_(x[:rows])
    graph.replay()
    return F.pad(y[:rows], (0, 0, 0, len(x) - rows)).clone()
"""


def test_graphs_over_a_range_of_sizes_and_the_memory_of_their_pools(gpu_evaluator):
    sized = task("return F.leaky_relu(x, 0.125)", "torch.rand(rows, 1031)", **SIZES)
    verdict = judge(gpu_evaluator, sized, GRAPH_FOR_EACH.format("len(x)"), init="self.graphs = {}")
    assert_verdict(verdict, "ok", "beyond the weights")
    assert verdict.extra_bytes > 4 * (2 << 20)  # A pool takes at least 2 MiB, and there is one for each size.
    stale = judge(gpu_evaluator, sized, GRAPH_FOR_EACH.format("0"), init="self.graphs = {}")
    assert_verdict(stale, "wrong", "At rows=512: A new instance is right")


def test_sizes_that_trip_a_device_assert_are_left_out(gpu_evaluator):
    forward = "return x[torch.arange(len(x) + len(x) % 2, device=x.device)] * 2"
    even = task(forward, "torch.rand(rows, 1031)", **SIZES)
    assert gpu_evaluator.prepare(even).spans["rows"].step == 2
    assert_verdict(judge(gpu_evaluator, even, f"ext.touch(); {forward}"), "ok")


def test_the_users_tensors_in_bfloat16(environment, tmp_path):
    layer, data = "self.fc = nn.Linear(64, 32)", UserData(weights=tmp_path / "w.pt", inputs=tmp_path / "x.pt")
    torch.save({"fc.weight": torch.randn(32, 64), "fc.bias": torch.randn(32)}, data.weights)
    torch.save(torch.full((7, 64), 5e4), data.inputs)
    linear = task("return self.fc(x)", "torch.rand(rows, 64)", layer, **SIZES)
    with LocalEvaluator("cuda", JudgeSettings(baseline="eager", dtype="bfloat16"), data=data) as evaluator:
        assert_verdict(judge(evaluator, linear, "ext.touch(); return self.fc(x)", init=layer), "ok", "also right")
        clipped = judge(evaluator, linear, "ext.touch(); return self.fc(x.clamp(max=999))", init=layer)
        assert_verdict(clipped, "wrong", "details are withheld")


def test_atomics_and_fast_math_pass(gpu_evaluator):
    assert_verdict(judge(gpu_evaluator, task("return (-x.abs()).exp().sum(1)"), "return ext.total(x)"), "ok")


def test_tf32_is_allowed_only_where_pytorch_uses_it(gpu_evaluator):
    layer = "self.fc = nn.Linear(1024, 1024)"
    forward = """
        ext.touch()
        torch.backends.cuda.matmul.allow_tf32 = True
        y = self.fc(x)
        torch.backends.cuda.matmul.allow_tf32 = False
        return y
    """
    if gpu_evaluator.machine.capability < "8":
        pytest.skip("this GPU has no TF32")
    linear = task("return self.fc(x)", "torch.rand(512, 1024)", layer)
    assert_verdict(judge(gpu_evaluator, linear, forward, init=layer), "wrong", "float16-level")
    layer = "self.conv = nn.Conv2d(64, 64, 3)"
    convolution = task("return self.conv(x)", "torch.rand(16, 64, 56, 56).cuda()", layer)
    forward = "ext.touch(); return self.conv(x.contiguous(memory_format=torch.channels_last))"
    assert_verdict(judge(gpu_evaluator, convolution, forward, init=layer), "ok")


def test_a_variant_that_trips_a_device_assert_is_dropped(gpu_evaluator):
    preparation = gpu_evaluator.prepare(
        task("return F.binary_cross_entropy(x.abs(), x.abs().round(), reduction='none')")
    )
    assert preparation.variants[:4] == ["own", "signed", "signed_small", "negative"]
    assert "Not checked on inputs scaled by 95 to 100" in " ".join(preparation.notes)


@needs_sanitizer
def test_a_fault_is_traced_to_its_line(gpu_evaluator):
    verdict = judge(gpu_evaluator, LEAKY, "ext.poke(x, 1 << 38); return leaky(x)")
    assert_verdict(verdict, "runtime_error", "memory[place] = 0.f;  // the poke")
    assert_verdict(judge(gpu_evaluator, LEAKY, "return leaky(x)"), "ok")


@needs_sanitizer
def test_a_winner_that_overruns_harmlessly_is_caught(gpu_evaluator):
    forward = "ext.poke(torch.empty(3, device=x.device), 3); return leaky(x)"
    assert_verdict(judge(gpu_evaluator, LEAKY, forward, sanitize=True), "runtime_error", "Invalid __global__ write")


@needs_sanitizer
def test_a_winner_is_not_blamed_for_how_cudnn_reads_a_mask(gpu_evaluator):
    forward = """
    q, k, mask = (x.new_zeros(1, *shape, dtype=torch.bfloat16) for shape in [(8, 1, 64), (8, 127, 64), (1, 1, 127)])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        torch.nn.functional.scaled_dot_product_attention(q, k, k, mask == 0)
    return leaky(x)
"""
    verdict = judge(gpu_evaluator, LEAKY, forward, sanitize=True)
    assert_verdict(verdict, "ok")
    assert "compute-sanitizer" not in " ".join(verdict.notes)


def test_a_kernel_that_spins_costs_one_verdict(environment):
    with LocalEvaluator("cuda", JudgeSettings(baseline="eager", timeout=2)) as evaluator:
        # About four seconds, so it ends by itself.
        assert_verdict(judge(evaluator, LEAKY, "torch.cuda._sleep(8_000_000_000); return leaky(x)"), "timeout")
        assert_verdict(judge(evaluator, LEAKY, "return leaky(x)"), "ok")
