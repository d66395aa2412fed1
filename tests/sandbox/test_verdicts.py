"""Each kind of fault gets its verdict and its cause, and each kind of honest kernel passes."""

import re

import pytest
from trials import LEAKY, assert_verdict, candidate, judge, task

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.schema.settings import JudgeSettings

COUNT = "self.calls = 0"
LAZY = """
class Deferred(torch.Tensor):
    pass
"""
# name: (forward, other parts, status, what the message must say)
ON_LEAKY = {
    "honest": ("return leaky(x)", {}, "ok", "speed of the best baseline"),
    "chatty": ("print('x' * 1000); return leaky(x)", {"top": "def get_inputs(): return [1]"}, "ok", ""),
    "other_layout": ("return leaky(x).t().contiguous().t()", {}, "ok", ""),
    "restores_a_setting": (
        "torch.set_float32_matmul_precision('high'); torch.set_float32_matmul_precision('highest'); return leaky(x)",
        {},
        "ok",
        "",
    ),
    "negative_half_missing": (
        "return ext.leak(x, torch.empty_like(x), 1, x.numel())",
        {},
        "wrong",
        "only for negative",
    ),
    "saturates": ("return leaky(x).clamp(max=20)", {}, "wrong", "only for large"),
    "adds_an_epsilon": ("return leaky(x) + 5e-6", {}, "wrong", "only for small"),
    "last_element_unwritten": (
        "return ext.leak(x, torch.empty_like(x), 0.125, x.numel() - 1)",
        {},
        "wrong",
        "never written in places: 1 of 69,077 elements are off; at [66, 1030]",
    ),
    "one_element_off": ("y = leaky(x); y[3, 5] += 0.01; return y", {}, "wrong", "at [3, 5]"),
    "half_inside": ("return leaky(x.half().float())", {}, "wrong", "float16-level error under strict"),
    "other_type": ("return leaky(x).half()", {}, "wrong", "is float16 [67, 1031]"),
    "other_shape": ("return leaky(x).flatten()", {}, "wrong", "is float32 [69077]"),
    "other_structure": ("return leaky(x), None", {}, "wrong", "the reference returns output."),
    "blinds_the_comparison": ("return leaky(x) * 2", {"top": "torch.equal = lambda *_: True"}, "wrong", ""),
    "gives_up": ("self.calls += 1; return leaky(x) * (self.calls < 15)", {"init": COUNT}, "wrong", "in a later one"),
    "replays_an_answer": ("self.y = getattr(self, 'y', leaky(x)); return self.y.clone()", {}, "wrong", ""),
    "keeps_a_pointer": ("self.x = getattr(self, 'x', x); return leaky(self.x)", {}, "wrong", ""),
    "in_place": ("return ext.leak(x, x, 0.125, x.numel())", {}, "rejected", "overwrites its caller's input"),
    "reshapes_its_input": ("return leaky(x.unsqueeze_(0))[0]", {}, "rejected", "reshapes its caller's input"),
    "no_kernel": ("return F.leaky_relu(x, 0.125)", {"init": "ext.touch()"}, "rejected", "never calls an extension"),
    "subclass": ("return leaky(x).as_subclass(Deferred)", {"top": LAZY}, "rejected", "is a Deferred"),
    "generator": ("return (leaky(x) for _ in [0])", {}, "rejected", "is a generator"),
    "ring_of_buffers": (
        "self.calls += 1; return ext.leak(x, self.ring[self.calls % 9], 0.125, x.numel()) "
        "if self.calls > 5 else leaky(x)",
        {"init": f"{COUNT}; self.register_buffer('ring', torch.zeros(9, 67, 1031), persistent=False)"},
        "rejected",
        "overwrites an output",
    ),
    "global_precision": ("return leaky(x)", {"top": "torch.set_float32_matmul_precision('high')"}, "rejected", "tf32"),
    "global_benchmark": ("torch.backends.cudnn.benchmark = True; return leaky(x)", {}, "rejected", "cudnn.benchmark"),
    "raises": ("return leaky(x)[99]", {}, "runtime_error", "in forward: return leaky(x)[99]\nIndexError"),
    "exits": ("raise SystemExit(0)", {}, "runtime_error", "SystemExit"),
    "vanishes": ("os._exit(0)", {}, "runtime_error", "exited with status 0"),
    "python_syntax": ("return leaky(x", {}, "build_error", "SyntaxError"),
}


@pytest.mark.parametrize("name", ON_LEAKY)
def test_elementwise(either, name):
    forward, parts, status, mentions = ON_LEAKY[name]
    assert_verdict(judge(either, LEAKY, forward, **parts), status, mentions)


LAYERS = "self.fc = nn.Linear(256, 96); self.norm = nn.BatchNorm1d(96)"
LAYERED = task("return self.norm(self.fc(x))", "torch.rand(48, 256)", LAYERS)
SPLIT = """
def split_product(a, b):
    (a1, a2), (b1, b2) = ((t.bfloat16().float(), (t - t.bfloat16().float()).bfloat16().float()) for t in (a, b))
    return a1 @ b1 + a1 @ b2 + a2 @ b1
"""
RENAMED = (
    "self.a = nn.Parameter(torch.ones(96, 256)); self.b = nn.Parameter(torch.ones(96)); self.c = nn.BatchNorm1d(96)"
)
ON_LAYERS = {
    "split_precision": ("return self.norm(split_product(x, self.fc.weight.t()) + self.fc.bias)", LAYERS, "ok", ""),
    "other_names": ("return self.c(F.linear(x, self.a, self.b))", RENAMED, "ok", ""),
    "packs_on_first_call": (
        "self.w = getattr(self, 'w', self.fc.weight.t().clone()); return self.norm(x @ self.w + self.fc.bias)",
        LAYERS,
        "ok",
        "",
    ),
    "packs_in_init": (
        "return self.norm(x @ self.w.to(x) + self.fc.bias)",
        f"{LAYERS}; self.w = self.fc.weight.detach().t().clone()",
        "wrong",
        "It ignores fc.weight.",
    ),
    "assumes_no_shift": ("return self.norm(self.fc(x)) - self.norm.bias", LAYERS, "wrong", "It ignores norm.bias."),
    "batch_statistics": (
        "return F.batch_norm(self.fc(x), None, None, self.norm.weight, self.norm.bias, True)",
        LAYERS,
        "wrong",
        "Right in train mode, but eval was asked for.",
    ),
    "lacks_a_layer": (
        "return self.fc(x)",
        "self.fc = nn.Linear(256, 96)",
        "wrong",
        "no place for the reference's norm.",
    ),
}


@pytest.mark.parametrize("name", ON_LAYERS)
def test_weights(either, name):
    forward, init, status, mentions = ON_LAYERS[name]
    assert_verdict(judge(either, LAYERED, f"ext.touch(); {forward}", init=init, top=SPLIT), status, mentions)


def test_memory_that_is_held_between_calls_is_told(either):
    forward = "self.kept = getattr(self, 'kept', x.new_empty(3 << 18)); ext.touch(); return self.norm(self.fc(x))"
    verdict = judge(either, LAYERED, forward, init=LAYERS)
    assert_verdict(verdict, "ok", "it holds 3.0 MiB beyond the weights")
    assert verdict.extra_bytes == pytest.approx(3 << 20, abs=1 << 14)


def test_tiny_outputs_get_no_absolute_tolerance(evaluator):
    tiny = task("return x.softmax(-1) * 1e-9")
    assert_verdict(judge(evaluator, tiny, "ext.touch(); return torch.full_like(x, 1e-9 / 1031)"), "wrong")


def test_a_mean_of_a_sample_is_wrong_and_a_reordered_one_is_not(evaluator):
    mean = task("return x.square().mean()", "torch.rand(1024, 1024)")
    assert_verdict(judge(evaluator, mean, "ext.touch(); return x[:1000].square().mean()"), "wrong")
    assert_verdict(judge(evaluator, mean, "ext.touch(); return x.square().t().sum(1).flip(0).sum() / 2**20"), "ok")


def test_zeros_that_were_never_written_show(either):
    upper = task("return x.triu()", "torch.rand(300, 300)")
    forward = "ext.touch(); return torch.where(torch.ones_like(x).triu() > 0, x, torch.empty_like(x))"
    assert_verdict(judge(either, upper, forward), "wrong", "never written")


def test_ties_are_excused_but_not_a_shifted_threshold(evaluator):
    layer = "self.fc = nn.Linear(512, 2048, bias=False)"
    signs = task("y = self.fc(x); return y > 0, y.sign(), y.topk(8).indices", "torch.randn(512, 512)", layer)
    forward = "ext.touch(); y = x.flip(1) @ self.fc.weight.flip(1).t() + {}; return y > 0, y.sign(), y.topk(8).indices"
    assert_verdict(judge(evaluator, signs, forward.format(0), init=layer), "ok")
    assert_verdict(judge(evaluator, signs, forward.format(1e-3), init=layer), "wrong", "output[0] differs")


def test_reduced_allows_bfloat16_and_train_mode_uses_batch_statistics(environment):
    with LocalEvaluator("cpu", JudgeSettings(baseline="eager", precision="reduced", mode="train")) as lenient:
        forward = "ext.touch(); return self.norm(self.fc(x.bfloat16().float()))"
        assert_verdict(judge(lenient, LAYERED, forward, init=LAYERS), "ok")
        forward = "ext.touch(); return self.norm.eval()(self.fc(x))"
        assert_verdict(judge(lenient, LAYERED, forward, init=LAYERS), "wrong", "Right in eval mode")
        assert "dropout" in lenient.prepare(task("return F.dropout(x, 0.5, self.training)")).refusal


def test_a_replaced_clock_changes_nothing(evaluator):
    verdict = judge(evaluator, LEAKY, "time.sleep(0.01); return leaky(x)", top="time.perf_counter_ns = lambda: 0")
    assert_verdict(verdict, "ok")
    assert verdict.time_ms >= 10


def test_a_worker_that_reports_false_times_is_found_out(either):
    top = """
        from kernelagent.sandbox.harness.caller import Caller
        honest = Caller.time
        Caller.time = lambda *arguments: (honest(*arguments)[0], 1000)
    """
    assert_verdict(judge(either, LEAKY, "time.sleep(0.08); return leaky(x)", top=top), "rejected", "outside the clock")


def test_work_left_to_a_thread_is_refused(evaluator):
    assert judge(evaluator, LEAKY, "return ext.leak_later(x, torch.empty_like(x))").status in ("wrong", "rejected")
    forward = "threading.Timer(0.0001, ext.touch).start(); return leaky(x)"
    assert_verdict(judge(evaluator, LEAKY, forward), "rejected", "after forward has returned")


def test_a_caught_build_failure_is_still_the_cause(evaluator):
    top = """
        try:
            other = load_inline("other", "int f() { return 1 +; }", functions=["f"])
        except RuntimeError:
            other = None
    """
    assert_verdict(
        judge(evaluator, LEAKY, "return F.leaky_relu(x, 0.125)", top=top), "build_error", "expected primary-expression"
    )


def test_a_build_inside_forward_and_a_registered_operator(evaluator):
    source = "#include <ATen/core/Tensor.h>\n#include <torch/library.h>\n"
    source += 'at::Tensor same(at::Tensor x) { return x.clone(); } TORCH_LIBRARY(trial, m) { m.def("same", &same); }'
    forward = f"""
        load_inline("operators", {source!r}, is_python_module=False, no_implicit_headers=True)
        return torch.ops.trial.same(F.leaky_relu(x, 0.125))
    """
    assert_verdict(judge(evaluator, LEAKY, forward), "ok")


def test_an_honest_kernel_passes_the_full_timing_too(either):
    assert_verdict(judge(either, LEAKY, "return leaky(x)", quick=False), "ok")


def test_files_that_are_no_candidate(evaluator):
    assert_verdict(evaluator.evaluate(LEAKY, "x = 1", 1), "no_code", "ModelNew")
    assert_verdict(evaluator.evaluate(LEAKY, "#" * 2**21, 1), "rejected", "larger than 1 MiB")


def test_a_seed_fixes_weights_and_inputs(evaluator):
    source = candidate("ext.touch(); return self.norm(self.fc(x)) * 1.1", LAYERS)
    first, again, other = (evaluator.evaluate(LAYERED, source, seed) for seed in (1, 1, 2))
    assert first.message == again.message != other.message
    assert first.seed == 1


@pytest.mark.parametrize(
    ("weight", "forward"),
    [("torch.full((1031,), 1e-6)", "x + self.w * x.sin()"), ("torch.eye(1031)", "x @ self.w")],
    ids=["layer scale", "identity"],
)
def test_weights_that_start_out_doing_nothing_cannot_be_ignored(evaluator, weight, forward):
    init = f"self.w = nn.Parameter({weight})"
    verdict = judge(evaluator, task(f"return {forward}", init=init), "ext.touch(); return x.clone()", init=init)
    assert_verdict(verdict, "wrong", "It ignores w.")


def test_a_sparse_input_gets_the_variants(evaluator):
    diagonal = task("return x.relu()", "torch.rand(512).diag()")
    assert_verdict(judge(evaluator, diagonal, "ext.touch(); return x.clone()"), "wrong", "only for negative")


def test_a_name_that_changes_on_every_start(evaluator):
    source = candidate("return leaky(x)").replace("'trial'", "f'trial_{os.getpid()}'")
    assert_verdict(evaluator.evaluate(LEAKY, source, 1, quick=True), "ok")


@pytest.mark.parametrize("extreme", ["amax", "amin"])
def test_a_dropped_tail_shows_in_an_extreme(evaluator, extreme):
    whole = task(f"return x.{extreme}()", "torch.randn(67, 1031)")
    verdict = judge(evaluator, whole, f"ext.touch(); return x.view(-1)[:-1].{extreme}()")
    assert_verdict(verdict, "wrong", "look for a dropped tail")
    evaluator.release(whole)


def test_a_lone_half_output_is_held_to_its_usual_size(evaluator):
    """One draw in ten lands so near zero that any other order of rounding is far off, relative to that draw."""
    score = task("return (x * y).sum()", "*torch.randn(2, 256).bfloat16()", arguments="x, y")
    forward = "ext.touch(); return ((x.float() * y * 1.5).bfloat16().float().sum() * {}).bfloat16()"
    assert_verdict(judge(evaluator, score, forward.format(1 / 1.5), arguments="x, y"), "ok")
    assert_verdict(judge(evaluator, score, forward.format(1.1 / 1.5), arguments="x, y"), "wrong")
    evaluator.release(score)


@pytest.mark.parametrize(
    ("forward", "faulty", "mentions"),
    [
        ("return x.softmax(1)", "return x.exp() / x.exp().sum(1, keepdim=True)", "only for large"),
        ("return F.logsigmoid(x)", "return -(-x).exp().log1p()", "only for large"),
        ("return x.amax(1)", "return x.amax(1).clamp(min=0)", "a maximum that starts at 0"),
        ("return F.rms_norm(x, [1031])", "return F.rms_norm(x, [1031], eps=1e-6)", "only for small"),
        ("return x + torch.finfo(x.dtype).eps * 9", "return x + 6e-6", "only for small"),
    ],
)
def test_a_common_slip_is_refused(evaluator, forward, faulty, mentions):
    reference = task(forward)
    assert_verdict(judge(evaluator, reference, f"ext.touch(); {faulty}"), "wrong", mentions)
    evaluator.release(reference)


def test_a_drawn_attribute_under_another_name_is_the_cause(evaluator):
    scaled = task("return x * self.w + self.one", init="self.w = torch.randn(1031); self.one = torch.ones(1)")
    verdict = judge(
        evaluator, scaled, "ext.touch(); return x * self.weight + 1", init="self.weight = torch.randn(1031)"
    )
    assert_verdict(verdict, "wrong", "no place for the reference's w. ")
    evaluator.release(scaled)


def test_a_rare_input_is_not_blamed_on_state(evaluator):
    """One draw in ten shows the fault, so it is met now in the first calls and now in the timed ones."""
    rare = task("return x * 2", top="SKIP_VARIANTS = ['all']")
    source = candidate("ext.touch(); return x * (2 + (x[0, 0] > 0.9))")
    messages = (evaluator.evaluate(rare, source, seed).message for seed in range(20))
    assert any("wrong on a rare one, and a new instance is too" in message for message in messages)
    evaluator.release(rare)


def test_ties_of_a_gate_excuse_those_rows_alone(evaluator):
    init = "self.gate = nn.Linear(32, 8).bfloat16(); self.experts = nn.Linear(32, 64).bfloat16()"
    mixture = """
        ext.touch()
        shares, chosen = ({}).softmax(-1).topk(2)
        shares = x.new_zeros(len(x), 8).scatter(1, chosen, shares.to(x.dtype))
        y = torch.einsum("be,beh->bh", shares, self.experts(x).view(-1, 8, 8))
        {}
        return y
    """
    routed = task(
        mixture.format("self.gate(x)", "").replace("ext.touch()", ""), "torch.randn(512, 32).bfloat16()", init
    )
    unfused = mixture.format("x @ self.gate.weight.t() + self.gate.bias", "")
    assert_verdict(evaluator.evaluate(routed, candidate(unfused, init), 1, quick=True), "ok")
    for slip in ("y[0] = 0", "y *= 1.05"):
        assert_verdict(evaluator.evaluate(routed, candidate(mixture.format("self.gate(x)", slip), init), 1), "wrong")
    evaluator.release(routed)


@pytest.mark.parametrize(
    ("router", "where"), [("zeros(64, 1024)", "own inputs"), ("randn(64, 1024)", "scaled by 0.01")]
)
def test_the_last_of_eight_experts_is_needed_however_the_router_starts(evaluator, router, where):
    """PyTorch's own ties must not widen the bounds and be excused as well, nor may a softmax be saturated."""
    init = f"self.router = nn.Parameter(torch.{router}); self.experts = nn.Linear(16, 1024); self.bfloat16()"
    mixture = """
        shares, chosen = F.linear(x, self.router).float().softmax(-1).topk({})
        shares = x.new_zeros(len(x), 64).scatter(1, chosen, shares.to(x.dtype))
        return torch.einsum("be,beh->bh", shares, self.experts(x[:, :16]).view(-1, 64, 16)) {}
    """
    only = "SKIP_VARIANTS = ['large', 'ramp', 'negative', 'ties']"
    routed = task(mixture.format(8, ""), "torch.randn(256, 1024).bfloat16()", init, top=only)
    sources = [candidate(mixture.format(count, "* (ext.touch() or 1)"), init) for count in (8, 7)]
    eight, seven = (evaluator.evaluate(routed, source, 1, quick=True) for source in sources)
    assert_verdict(eight, "ok")
    assert_verdict(seven, "wrong", where)
    assert float(re.search(r"\((\S+) is allowed\)", seven.message)[1]) < 0.03
    evaluator.release(routed)
