"""Tasks with `SIZES`: one instance must be right over the whole range, and is timed at each listed size."""

import random
from statistics import geometric_mean
from types import SimpleNamespace

import pytest
from trials import assert_verdict, judge, task

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.judge.inputs.sizes import Range, listed_sizes, product
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.preparation import Formula, Span
from kernelagent.schema.settings import JudgeSettings

KEYWORDS = "batch=2, seq=16"
LISTED = [{"batch": 2, "seq": 16}, {"batch": 8, "seq": 256}]


def sized(forward, inputs="torch.rand(batch, seq, 8)", sizes="[{}, {'batch': 8, 'seq': 256}]", **parts):
    return task(forward, inputs, top=f"SIZES = {sizes}", keywords=KEYWORDS, **parts)


SIZED = sized("return F.leaky_relu(x, 0.125)")


def test_each_listed_size_is_timed_and_a_slowdown_on_one_is_told(either):
    preparation = either.prepare(SIZED)
    assert [listed.size for listed in preparation.sizes] == LISTED
    assert [listed.inputs[0].shape for listed in preparation.sizes] == [[2, 16, 8], [8, 256, 8]]
    assert [listed.profile.floor.bytes for listed in preparation.sizes] == [2 * 4 * 256, 2 * 4 * 16384]
    assert preparation.spans == {"batch": Span(low=2, high=8), "seq": Span(low=16, high=256)}
    assert preparation.max_product is None
    verdict = judge(either, SIZED, "x.shape[1] == 16 and time.sleep(0.01); return leaky(x)")
    assert_verdict(verdict, "ok", "slower than PyTorch at batch=2, seq=16")
    assert [each.size for each in verdict.sizes] == LISTED
    assert verdict.time_ms == pytest.approx(geometric_mean(each.time_ms for each in verdict.sizes))
    assert verdict.timing.speedup == pytest.approx(geometric_mean(each.timing.speedup for each in verdict.sizes))


UNLISTED = "(not listed, but within the range of SIZES): "
# name: (forward, status, what the message must say)
FAULTS = {
    "only_listed": ("return leaky(x) * (x.shape[:2] in [(2, 16), (8, 256)])", "wrong", UNLISTED + "It was right at"),
    "drops_the_tail": ("return ext.leak(x, torch.empty_like(x), 0.125, x.numel() // 16 * 16)", "wrong", UNLISTED),
    "mixed_corner": ("assert x.shape[:2] != (8, 16); return leaky(x)", "runtime_error", "At batch=8, seq=16 (not"),
    "crashes": ("x.shape[1] % 2 and os._exit(3); return leaky(x)", "runtime_error", UNLISTED + "The candidate's"),
    "first_size_kept": (
        "self.n = getattr(self, 'n', x.numel()); return ext.leak(x, torch.empty_like(x), 0.125, self.n)",
        "wrong",
        "At batch=8, seq=256: A new instance is right at this size",
    ),
    "cache_keyed_on_one_keyword": (
        "n = vars(self).setdefault(str(x.shape[1]), x.numel())\n"
        "return ext.leak(x, torch.empty_like(x), 0.125, min(n, x.numel()))",
        "wrong",
        "A new instance is right",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_at_some_sizes_only(evaluator, name):
    forward, status, mentions = FAULTS[name]
    assert_verdict(judge(evaluator, SIZED, forward), status, mentions)


def test_a_far_corner_is_cut_off_and_the_forms_are_found(evaluator):
    inputs = "torch.rand(batch * seq, 256), torch.rand(batch, seq + 1, 3)[:, :, :2], torch.rand(seq // 2), 2 * seq, 0.5"
    sizes = "[{'batch': 1, 'seq': 512}, {'batch': 64, 'seq': 4}]"
    wide = sized("return x.sin() * n", inputs, sizes, arguments="x, y, z, n, scale")
    preparation = evaluator.prepare(wide)
    assert preparation.max_product == 2048
    assert "batch * seq is at most 2048" in preparation.notes[0]
    x, y, z, n, output = preparation.forms
    assert x.shape == output.shape == [Formula(keywords=["batch", "seq"], factor=1), Formula(offset=256)]
    assert y.shape[1] == Formula(keywords=["seq"], factor=1, offset=1)
    assert [rule.at({"batch": 5, "seq": 9}) for rule in y.strides] == [30, 3, 1]
    assert (x.contiguous, y.contiguous, z.shape) == (True, False, [None])
    assert (n.name, n.value) == ("inputs[3]", Formula(keywords=["seq"], factor=2))
    forward = "assert len(x) <= 2048; ext.touch(); return x.sin() * n"
    assert_verdict(judge(evaluator, wide, forward, arguments="x, y, z, n, scale"), "ok")
    evaluator.release(wide)


def test_sizes_that_the_reference_cannot_take_are_left_out(evaluator):
    forward = "return x.view(len(x), -1, 32).sin()"
    picky = sized(f"x.shape[:2] == (8, 16) and os._exit(1); {forward}")
    preparation = evaluator.prepare(picky)
    assert preparation.spans["seq"] == Span(low=16, high=256, step=4)
    assert "such as batch=8, seq=16: it takes the reference's process down" in preparation.notes[-1]
    assert_verdict(judge(evaluator, picky, f"ext.touch(); {forward}"), "ok")
    assert_verdict(judge(evaluator, picky, f"ext.touch(); {forward} * (x.shape[1] in (16, 256))"), "wrong", UNLISTED)
    evaluator.release(picky)


SLOW_COMPILER = """
graphs = []
def backend(graph, examples, options=None):
    graphs.append(graph)
    if len(graphs) > 9 or any(isinstance(each, torch.SymInt) for each in examples):
        os._exit(1)
    return lambda *arguments: time.sleep(0.002) or graph(*arguments)
torch.compile = lambda model, real=torch.compile, **options: real(model, **options | {"backend": backend})
SIZES = [{"seq": 8 * n} for n in range(1, 10)]
"""


def test_every_listed_size_is_compiled_statically_and_in_the_dtype(environment):
    init = "self.fc = nn.Linear(64, 8)"
    layer = task(
        "return self.fc(x[0]), None",
        "(torch.rand(64, seq).t(), torch.arange(3))",
        init,
        top=SLOW_COMPILER,
        keywords="seq",
    )
    with LocalEvaluator("cpu", JudgeSettings(dtype="bfloat16")) as evaluator:
        preparation = evaluator.prepare(layer)
        # More than PyTorch's limit of eight, past which it would run eager, which does not sleep.
        assert [listed.compile_ms >= 2 for listed in preparation.sizes] == [True] * 9
        first = preparation.sizes[0]
        assert [(each.dtype, each.strides) for each in first.inputs] == [("bfloat16", [1, 8]), ("int64", [1])]
        assert {each.dtype for each in preparation.weights} == {"bfloat16"}
        forward = "ext.touch(); return self.fc(x[0]) * (1.1 if len(x[0]) % 8 else 1), None"
        assert_verdict(judge(evaluator, layer, forward, init=init), "wrong", UNLISTED)


def test_a_listed_size_that_fails_is_named(evaluator):
    refusal = evaluator.prepare(sized("return x[:, 100]")).refusal
    assert refusal.startswith("At batch=2, seq=16: The task fails")
    changing = sized("return x * 2", "torch.rand(batch, seq), None if seq < 99 else torch.rand(3)", arguments="x, y")
    assert "same at every size" in evaluator.prepare(changing).refusal


@pytest.mark.parametrize(
    ("sizes", "mentions"),
    [
        ([], "list of dicts"),
        ({"batch": 1}, "list of dicts"),
        ([(1, 2)], "list of dicts"),
        ([{}], "names no keyword"),
        ([{"sequence": 1}], r"'sequence', which is no keyword argument of get_inputs\(width, batch\)"),
        ([{"batch": 0}], "positive integers"),
        ([{"batch": 2.0}], "positive integers"),
        ([{"batch": True}], "positive integers"),
        ([{"width": 2}, {"batch": 2}], r"SIZES\[1\] leaves out width"),
        ([{"batch": 4}, {}], "batch=4 more than once"),
        ([{"batch": n} for n in range(1, 18)], "17 entries"),
    ],
)
def test_bad_sizes(sizes, mentions):
    with pytest.raises(Unfit, match=mentions):
        listed_sizes(SimpleNamespace(SIZES=sizes, get_inputs=lambda width, batch=4: []))


def test_a_constant_that_happens_to_be_called_sizes_is_left_alone():
    assert listed_sizes(SimpleNamespace(SIZES=[512, 256], get_inputs=lambda: [])) == []


@pytest.mark.parametrize("most", [None, 16384])
def test_every_seed_draws_odd_sizes_within_the_promise(most):
    promise = Range([{"batch": 1, "seq": 4096}, {"batch": 64, "seq": 16}], most)
    for seed in range(200):
        corners, draws = promise.corners(random.Random(seed)), promise.draws(random.Random(seed))
        assert all(size in promise for size in corners + draws)
        assert {"batch": 1, "seq": 16} in corners
        assert max(map(product, corners)) == (most or 64 * 4096)
        assert any(size["seq"] % 2 for size in draws)
        assert any(size["batch"] % 2 and size["batch"] > 1 for size in draws)
        assert draws != sorted(draws, key=product)


# name: the sizes at which a kernel with this fault is wrong
SOMETIMES_WRONG = {
    "tail": lambda batch, seq: seq % 8,
    "all_but_one_of_the_tail": lambda batch, seq: seq % 8 == 7,
    "tail_of_the_large_kernel": lambda batch, seq: seq > 2000 and batch > 6 and seq % 2,
    "tail_of_the_middle_kernel": lambda batch, seq: 512 < seq < 520 and seq % 2,
    "tail_at_batch_one": lambda batch, seq: batch == 1 and seq % 2,
    "guards_one_keyword": lambda batch, seq: batch % 8 == 0 and seq % 2,
    "guards_the_other": lambda batch, seq: seq % 128 == 0 and batch in (3, 5, 7),
    "unlisted_power_of_two": lambda batch, seq: seq in (256, 1024),
    **{f"guard_{n}_is_too_weak": lambda batch, seq, n=n: seq % (2 * n) == n for n in (2, 4, 8, 16, 32, 64, 128)},
    **{f"flat_guard_{n}": lambda batch, seq, n=n: batch * seq % (2 * n) == n for n in (2, 4, 8, 16, 32)},
}


def test_no_seed_misses_a_common_fault():
    promise = Range([{"batch": 1, "seq": 128}, {"batch": 4, "seq": 512}, {"batch": 8, "seq": 2048}])
    for seed in range(100):
        draws = promise.draws(random.Random(seed))
        assert [name for name, wrong in SOMETIMES_WRONG.items() if not any(wrong(**size) for size in draws)] == []


def test_a_tail_that_hardly_ever_holds_the_maximum(evaluator):
    highest = sized("return x.amax(1)", "torch.randn(batch, seq)", "[{'seq': 2048}, {'seq': 4096}]")
    verdict = judge(evaluator, highest, "ext.touch(); return x[:, : x.shape[1] // 2 * 2].amax(1)")
    assert_verdict(verdict, "wrong", "two of them at the end")
    evaluator.release(highest)
