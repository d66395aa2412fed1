"""Kernels that are right on what `get_inputs` draws and wrong on what users feed them, beside honest ones."""

from random import Random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from trials import HEADER, assert_verdict, judge, module, task

from kernelagent.sandbox.harness.hardware import Cpu
from kernelagent.sandbox.harness.protocol import Assignment, Job
from kernelagent.sandbox.judge.accuracy.domain import Guard
from kernelagent.sandbox.judge.inputs import edits
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.sandbox.profiling.standalone import step_and_inputs
from kernelagent.schema.settings import JudgeSettings

ROWS = "torch.randn(32, 256)"
QKV = "*(torch.randn(2, 2, 16, 8) for _ in 'qkv')"
ONLINE = "x.logsumexp(1) + (x[:, 0] - x[:, 0])"
"""As a running maximum that starts at -inf."""
LOSS = "(({}) - x.gather(1, y.clamp(min=0)[:, None])[:, 0]).where(y != -100, 0).sum() / (y != -100).sum()"


class Case(NamedTuple):
    arguments: str
    inputs: str
    reference: str
    honest: str
    faulty: dict[str, str]
    """With what the refusal must say."""
    init: str = ""
    top: str = ""
    keywords: str = ""


CASES = {
    "variance": Case(
        "x",
        ROWS,
        "x.var(0)",
        "(x - x.mean(0)).square().sum(0) / 31",
        {"(x.square().sum(0) - x.sum(0) ** 2 / 32) / 31": "mean is 100 times"},
    ),
    "cosine": Case(
        "x, y",
        f"{ROWS} * 2 - 1, {ROWS}",
        "F.cosine_similarity(x, y)",
        "(F.normalize(x) * F.normalize(y)).sum(1)",
        {"(F.normalize(y) * x).sum(1) / x.norm(dim=1)": "rows of zeros"},
    ),
    "first_of_equal": Case(
        "x",
        f"{ROWS}.bfloat16()",
        "tuple(x.max(0))",
        "x.amax(0), x.float().argmax(0)",
        {"x.amax(0), 31 - x.flip(0).argmax(0)": "many equal values"},
    ),
    "any_of_equal": Case(
        "x",
        ROWS,
        "tuple(x.topk(8)), tuple(x.topk(3, sorted=False))",
        "(x.topk(8)[0], 255 - x.flip(1).topk(8)[1]), tuple(each.flip(1) for each in x.topk(3))",
        {"(v := x.topk(8)[0], (x[:, None] == v[..., None]).int().argmax(-1)), tuple(x.topk(3))": "no index twice"},
    ),
    "loss_at_any_size": Case(
        "x, y",
        "torch.randn(8, n), torch.randint(n, (8,))",
        "F.cross_entropy(x, y)",
        LOSS.format("x.logsumexp(1)"),
        {LOSS.format(ONLINE): "-inf", "F.cross_entropy(x, y, reduction='none').mean()": "special integers"},
        top="SIZES = [{'n': 9}, {'n': 6}]",
        keywords="n",
    ),
    "attention": Case(
        "q, k, v, m",
        f"{QKV}, torch.ones(2, 1, 1, 16).long()",
        "(q @ k.mT + (1 - m.float()) * torch.finfo(torch.float32).min).softmax(-1) @ v",
        "(q @ k.mT).masked_fill(m == 0, -3e38).softmax(-1) @ v",
        {"(q @ k.mT).masked_fill(m == 0, -torch.inf).softmax(-1) @ v": "other masks"},
    ),
    "embedding": Case(
        "x",
        "torch.randint(1, 100, (4, 16))",
        "self.table(x) * (x != 777)[..., None]",
        "self.table.weight[x].masked_fill((x == 777)[..., None], 0)",
        {"self.table(x)": "special integers", "self.table(x % 900) * (x != 777)[..., None]": "special integers"},
        init="self.table = nn.Embedding(1000, 8)",
    ),
    "cache": Case(
        "x, y, z",
        f"{ROWS}, torch.arange(8), torch.randn(8, 256)",
        "x.index_put((y,), z)",
        "x.index_put((y.flip(0),), z.flip(0))",
        {"torch.cat([z, x[8:]])": "without the structure", "x.index_put((y.clamp(min=0),), z)": "special integers"},
    ),
    "scatter_add": Case(
        "x, y, z",
        f"{ROWS}, {ROWS}.argsort(1)[:, :9], torch.randn(32, 9)",
        "x.scatter_add(1, y, z)",
        "x.scatter_add(1, y.flip(1), z.flip(1))",
        {"x.scatter(1, y, z + x.gather(1, y))": "integers that repeat"},
    ),
    "promised_structure": Case(
        "x, m",
        "torch.rand(40, 40).triu(), torch.ones(40, 40).tril().bool()",
        "F.normalize((x @ x.t()) * m)",
        "F.normalize((x.triu() @ x.triu().t()).tril())",
        {"(y := (x @ x.t()) * m) / y.norm(dim=1, keepdim=True)": "rows of zeros"},
        top="SKIP_VARIANTS = ['unstructured']",
    ),
    "scales_beside_a_variance": Case(
        "x",
        ROWS,
        "((x / self.variance.sqrt()) * self.scale + 1).relu()",
        "(x * (self.scale * self.variance.rsqrt()) + 1).relu()",
        {"(x / self.variance.sqrt() + 1 / self.scale).relu() * self.scale": "negative or zero"},
        init="self.scale = nn.Parameter(torch.ones(256)); self.variance = nn.Parameter(torch.ones(256))",
    ),
    "nearest_by_cosine": Case(
        "x, y",
        "torch.randn(256, 64), torch.randn(48, 64)",
        "(i := (F.normalize(x) @ F.normalize(y).T).argmax(1)), y[i]",
        "(i := (x @ y.T / y.norm(dim=1).clamp(min=1e-12)).argmax(1)), y[i]",
        {"(i := ((x @ y.T / y.norm(dim=1).clamp(min=1e-12)).half()).argmax(1)), y[i]": "output[0] differs"},
        top="SKIP_VARIANTS = ['ties']",
    ),
    "few_floats": Case(
        "x, t, y, m",
        "torch.randn(9, 9), torch.tensor(1.0), torch.randint(2, (9, 9)).float(), torch.full((9, 9), -1e4).triu(1)",
        "(x * y / t + m).softmax(1)",
        "(x * (y / t) + m).log_softmax(1).exp()",
        {
            "(x * y + m).softmax(1)": "without the structure",
            "(x * (y != 0) / t + m).softmax(1)": "may hold any value",
            "(x * y / t - 1e4 * (m < -99)).softmax(1)": "may hold any value",
        },
    ),
    "empty_segments": Case(
        "x, y",
        "torch.randn(1024), torch.randint(16, (1024,))",
        "x.new_zeros(16).index_reduce(0, y, x, 'mean', include_self=False)",
        "x.new_zeros(16).index_add(0, y, x) / y.bincount(minlength=16).clamp(min=1)",
        {"x.new_zeros(16).index_add(0, y, x) / y.bincount(minlength=16)": "may be empty"},
    ),
    "masked_rows": Case(
        "x",
        ROWS,
        "x.log_softmax(1)",
        "x.clamp(min=-3e38).log_softmax(1)",  # Free where the reference is not finite.
        {f"x - ({ONLINE})[:, None]": "masked with -inf"},
    ),
    "one_scale": Case(
        "x",
        ROWS,
        "(x * self.scale).amax(1)",
        "(x * globals().setdefault('KEPT', self.scale.item())).amax(1)",  # Right, though no drop-in.
        {
            "x.amax(1) * self.scale": "negative or zero",
            "x.amax(1) * globals().setdefault('KEPT', self.scale)": "negative",
        },
        init="self.scale = nn.Parameter(torch.tensor(2.0))",
    ),
}
CASES |= {
    f"{count}_slopes": Case(
        "x",
        f"torch.randn(64, {width})",
        "self.act(x)",
        "x.where(x > 0, self.act.weight * x)",
        {"x.maximum(self.act.weight * x)": "past 1"},
        init=f"self.act = nn.PReLU({count})",
    )
    for count, width in [(1, 96), (3, 3), (96, 96)]
}


@pytest.mark.parametrize("name", CASES)
def test_the_honest_one_passes_and_a_refusal_names_the_kind(either, name):
    case = CASES[name]
    reference = task(f"return {case.reference}", case.inputs, case.init, case.arguments, case.top, case.keywords)
    for forward, mentions in {case.honest: "", **case.faulty}.items():
        verdict = judge(either, reference, f"ext.touch(); return {forward}", arguments=case.arguments, init=case.init)
        assert_verdict(verdict, "wrong" if mentions else "ok", mentions)
    either.release(reference)


def test_signed_keeps_every_input_from_being_negative(evaluator):
    inputs = "torch.rand(40, 30) + 1, torch.zeros(30), torch.randint(40, (9,))"
    positive = task("return (x + y)[z].sigmoid()", inputs, arguments="x, y, z", top="SKIP_VARIANTS = ['signed']")
    forward = "ext.touch(); assert min(x.min(), y.min(), z.min()) >= 0; return (x + y)[z].sigmoid()"
    assert_verdict(judge(evaluator, positive, forward, arguments="x, y, z"), "ok")
    evaluator.release(positive)


def test_a_crash_names_the_kind(evaluator):
    lookup = task("return x[y]", f"{ROWS}, torch.randint(32, (9,))", arguments="x, y")
    verdict = judge(evaluator, lookup, "ext.touch(); return x.index_select(0, y)", arguments="x, y")
    assert_verdict(verdict, "runtime_error", "On special integers")
    evaluator.release(lookup)


def test_a_tool_that_looks_for_the_crash_gets_the_same_kind_of_input(monkeypatch):
    monkeypatch.syspath_prepend("task")  # So that what loading the task adds to the path is taken back.
    lookup = task("return x[y]", f"{ROWS}, torch.randint(32, (9,))", arguments="x, y")
    source = HEADER + module("ModelNew", "return x.index_select(0, y)", arguments="x, y")
    assignment = Assignment(job=Job(task=lookup, settings=JudgeSettings(), kind="cpu"), source=source, builds={})
    with torch.no_grad():
        step, batch = step_and_inputs(assignment, Cpu(), "special_integers")
        with pytest.raises(IndexError):
            [step.module(*inputs.arguments()) for inputs in batch]


def test_a_result_that_hangs_on_an_open_tie_is_not_checked_on_ties(evaluator):
    chosen = task("return torch.zeros_like(x).scatter(1, x.topk(4).indices, 1.0)", ROWS)
    assert not {"ties", "zeros", "zero_rows"} & set(evaluator.prepare(chosen).variants)
    evaluator.release(chosen)


def test_a_half_type_is_held_against_float32_where_float64_does_not_run(evaluator):
    half = task("assert x.dtype != torch.float64; return x.sin()", f"{ROWS}.bfloat16()")
    verdict = judge(evaluator, half, "ext.touch(); return x.sin()")
    assert (verdict.accuracy.truth, verdict.accuracy.error > 0) == ("float32", True)
    evaluator.release(half)


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.binary_cross_entropy(torch.full((2,), 2.0), torch.ones(2)),
        lambda: torch.ones(2).long() // torch.arange(2),
        lambda: torch.ones(4, 2).index_put((torch.tensor([3, -1]),), torch.rand(2, 2)),
        lambda: torch.ones(4).index_copy(0, torch.tensor([1, 1]), torch.rand(2)),
        lambda: torch.full((2, 2), -torch.inf) @ torch.ones(2, 2),
        lambda: torch.tensor([torch.nan]).char(),
    ],
)
def test_what_a_gpu_would_assert_on_or_leave_undefined_is_refused_first(call):
    with Guard(ordered_writes=True, finite_products=True), pytest.raises(Unfit):
        call()


def test_an_edit_goes_by_the_axes_whatever_the_strides():
    tensor = torch.rand(30, 61).t()[1::2].expand(3, 30, 30)
    edits.Edit(0, lambda tensor, chance: edits.fill_rows(tensor, chance, value=0)).apply(tensor, Random(0))
    assert all(0 < (tensor[0] == 0).all(axis).sum() <= 2 for axis in (0, 1))
