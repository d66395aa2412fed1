"""Tasks as people write them, and tasks on which no verdict could be trusted."""

import pytest
from trials import assert_verdict, judge, task

from kernelagent.errors import TaskError, UsageError
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.judge.inputs.variants import VARIANTS
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.tasks.files import read_task

NOT_NEGATIVE = ["own", "large", "large_mean", "zero_rows", "zeros", "ties"]
NOT_FOR_PLAIN_FLOATS = ["unstructured", "masks", "repeats", "special_integers"]
# name: (arguments, inputs, forward, a forward that is wrong)
SHAPES = {
    "structured_outputs": (
        "x",
        "torch.randn(40, 30)",
        "return {'a': x * 2, 'b': (x.sum().item(), None, [x.argmax(1)])}",
        "return {'a': x * 2, 'b': (x.sum().item(), None, [x[:, 1:].argmax(1) + 1])}",
    ),
    "mixed_inputs": (
        "x, rows, mask, scale, how",
        "torch.rand(40, 30), torch.randint(40, (9,)), torch.rand(9, 30) > 0.5, 0.5, {'by': 'sum'}",
        "return getattr(x[rows] * mask * scale, how['by'])(1)",
        "return (x[rows] * scale).sum(1)",
    ),
    "strided_inputs": (
        "a, b, c",
        "torch.rand(30, 40).t(), torch.rand(40, 61)[:, 1::2], torch.rand(30).expand(40, 30)",
        "assert (a.stride(), b.stride(), c.stride()) == ((1, 40), (61, 2), (0, 1)); return a * b + c",
        "return a.t().reshape(40, 30) * b + c",
    ),
    "bfloat16": ("x", "torch.rand(40, 900).bfloat16()", "return x.softmax(1)", "return x.softmax(1) * 0.9"),
    "float16": ("x", "torch.rand(40, 90, dtype=torch.half)", "return x.sigmoid() * x", "return x.sigmoid() * x.abs()"),
    "float64": ("x", "torch.rand(40, 90).double()", "return x.sin()", "return x.float().sin().double()"),
    "cuda_in_get_inputs": (
        "a, b",
        "torch.rand(40).cuda(), torch.rand(40, device='cuda:0').to('cuda')",
        "return a.abs() + b",
        "return a + b",
    ),
    "in_place": ("x", "torch.rand(40, 30)", "return x.mul_(3).relu_()", "return (x * 3).relu()"),
    "view_of_the_input": ("x", "torch.rand(40, 30)", "return x.t()", "return x.reshape(30, 40).clone()"),
    "shape_follows_values": ("x", "torch.rand(400)", "return x[x > 0.5]", "return x[x > 0.5].flip(0)"),
    "triangular": ("x", "torch.rand(40, 40).triu()", "return x.abs() @ x", "return x.triu().abs() @ x"),
    "from_numpy": (
        "x",
        "torch.from_numpy(__import__('numpy').random.rand(40, 30)).float()",
        "return x.abs()",
        "return x.clone()",
    ),
    "huge_masks": (
        "x",
        "torch.rand(9, 40)",
        "return x.sin().masked_fill(x.triu() == 0, torch.finfo(x.dtype).min)",
        "return (x * 0).masked_fill(x.triu() == 0, torch.finfo(x.dtype).min)",
    ),
    "masked_scores": ("x", "torch.rand(9, 40)", "return x.masked_fill(x.triu() == 0, -torch.inf)", "return x.triu()"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_right_passes_and_wrong_does_not(evaluator, name):
    arguments, inputs, forward, wrong = SHAPES[name]
    reference = task(forward, inputs, arguments=arguments)
    assert_verdict(judge(evaluator, reference, f"ext.touch(); {forward}", arguments=arguments), "ok")
    assert_verdict(judge(evaluator, reference, f"ext.touch(); {wrong}", arguments=arguments), "wrong")
    evaluator.release(reference)


@pytest.mark.parametrize("inputs", ["torch.manual_seed(0) and torch.rand(40, 30)", "FIXED"])
def test_inputs_that_never_change_cannot_be_remembered(evaluator, inputs):
    fixed = task("return x.sin()", inputs, top="FIXED = torch.rand(40, 30)\nSKIP_VARIANTS = ['all']")
    forward = """
        ext.touch()
        self.first = getattr(self, 'first', x.sin())
        return self.first.clone() if 0 <= x.min() and x.max() <= 1 else x.sin()
    """
    assert_verdict(judge(evaluator, fixed, forward), "wrong", "in a later one")


def test_an_unregistered_random_tensor_reaches_the_candidate(evaluator):
    init = "self.shift = torch.randn(1031)"
    assert_verdict(
        judge(evaluator, task("return x + self.shift", init=init), "ext.touch(); return x + self.shift", init=init),
        "ok",
    )


def test_variants_outside_the_domain_are_dropped(evaluator):
    preparation = evaluator.prepare(task("return x.sqrt()"))
    assert preparation.variants == NOT_NEGATIVE
    assert "Not checked on signed inputs: the reference's output is not finite." in preparation.notes


def test_a_task_turns_off_variants_and_every_verdict_says_so(evaluator):
    positive = task("return x.abs()", top="SKIP_VARIANTS = ['signed']")
    assert evaluator.prepare(positive).variants == NOT_NEGATIVE
    note = "Not checked on these input variants, which the task turns off: "
    note += "outliers, signed, signed_large, signed_small, ramp, negative, negative_mean, minus_inf."
    for forward, status in [("ext.touch(); return x.clone()", "ok"), ("return x + 1", "wrong")]:
        verdict = judge(evaluator, positive, forward)
        assert (verdict.status, verdict.notes) == (status, [note])
    evaluator.release(positive)


def test_a_variant_that_kills_the_judge_is_dropped(evaluator):
    preparation = evaluator.prepare(task("return x * 2 if x.abs().max() > 0.1 else os._exit(1)"))
    assert set(VARIANTS) - set(preparation.variants) == {"signed_small", "zeros", *NOT_FOR_PLAIN_FLOATS}


def test_without_float64_it_says_so(evaluator):
    forward = "return x.float() @ self.fc.weight"
    init = "self.fc = nn.Linear(8, 1031)"
    verdict = judge(evaluator, task(forward, init=init), f"ext.touch(); {forward}", init=init)
    assert verdict.accuracy.truth == "reference"
    assert "float64" in verdict.notes[0]


def test_a_layer_that_a_lambda_calls_runs_in_float64_too(evaluator):
    init = "self.fc = nn.Linear(1031, 8); self.mlp = lambda x: self.fc(x).relu()"
    assert evaluator.prepare(task("return self.mlp(x)", init=init)).notes == []


@pytest.mark.parametrize(
    ("broken", "mentions"),
    [
        (task("return x + undefined"), "task.py, line 11, in forward: return x + undefined\nNameError"),
        (task("return x", top="import not_installed"), "task.py, line 5, in <module>: import not_installed"),
        (task("return x", top="raise SystemExit(2)"), "SystemExit"),
        (task("os.abort()"), "was ended by signal 6"),
        (Task(filename="empty.py", source=""), "empty.py defines no Model"),
        (task("return x + torch.rand_like(x)"), "disagrees with itself"),
        (task("return x", top="SKIP_VARIANTS = ['own']"), "'own', which cannot be turned off. Choose from all, large,"),
        (task("return x * 0"), "same output for every input"),
        (task("return x * torch.nan"), "all NaN"),
        (task("return (x - x.mean(1, keepdim=True)).mean(1)"), "rounding noise"),
        (task("return object()"), "not a plain tensor"),
        (task("return x", "torch.rand(1 << 22, 1 << 22)"), "does not fit"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_unfit_tasks_are_refused_with_the_reason(evaluator, broken, mentions):
    assert mentions in evaluator.prepare(broken).refusal
    with pytest.raises(TaskError):
        evaluator.evaluate(broken, "", 1)


def test_eager_goes_on_when_torch_compile_fails(environment):
    top = (
        "def refuse(*_, **__): raise RuntimeError('no backend')\n"
        "torch.compile = lambda model, real=torch.compile, **options: real(model, **options | {'backend': refuse})"
    )
    with LocalEvaluator("cpu", JudgeSettings()) as evaluator:
        uncompilable = task("return F.leaky_relu(x, 0.125)", top=top)
        assert evaluator.prepare(uncompilable).notes == ["torch.compile is left out: RuntimeError: no backend."]
        verdict = judge(evaluator, uncompilable, "return leaky(x)")
        assert (verdict.speedup.compile, verdict.timing.baseline) == (None, "eager")


@pytest.mark.parametrize(("first_line", "encoding"), [("", "utf-8-sig"), ("# -*- coding: latin-1 -*-\n", "latin-1")])
def test_files_as_people_save_them(evaluator, tmp_path, first_line, encoding):
    folder = tmp_path / "mes modèles"
    (folder / "parts").mkdir(parents=True)
    (folder / "parts" / "__init__.py").write_text("from .slopes import SLOPE\n")
    (folder / "parts" / "slopes.py").write_text("SLOPE = 0.125\n")
    (folder / "unused.py").write_text("SECRET = 1\n")
    source = task("return F.leaky_relu(x, SLOPE * len('é'))", top="from parts import SLOPE").source
    source = f"{first_line}{source}if __name__ == '__main__':\n    raise SystemExit(1)\n"
    (folder / "ma tâche.py").write_bytes(source.replace("\n", "\r\n").encode(encoding))
    read = read_task(folder / "ma tâche.py")
    assert list(read.helpers) == ["parts/__init__.py", "parts/slopes.py"]
    assert_verdict(judge(evaluator, read, "return leaky(x)"), "ok")


@pytest.mark.parametrize(
    ("content", "mentions"),
    [(b"x = 1\ndef f(:\n", "line 2"), ("x = 1".encode("utf-16"), "UTF-8"), (b"\xff", "UTF-8"), (b"#" * 2**21, "1 MiB")],
    ids=["syntax", "utf-16", "bytes", "size"],
)
def test_unreadable_files(tmp_path, content, mentions):
    (tmp_path / "task.py").write_bytes(content)
    with pytest.raises(UsageError, match=mentions):
        read_task(tmp_path / "task.py")


EMBEDDING = "self.table = nn.Embedding(999, 256); self.fc = nn.Linear(256, 1024, bias=False)"
DEEP = "self.net = nn.Sequential(*(m for _ in range(24) for m in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())))"
# name: (inputs, init, forward, an honest candidate's forward if it is another)
HONEST = {
    "ties_from_token_ids": (
        "torch.randint(999, (999,))",
        EMBEDDING,
        "return self.fc(self.table(x)) > 0",
        "return self.table(x).flip(1) @ self.fc.weight.flip(1).t() > 0",
    ),
    "exact_ties": (
        "torch.rand(64, 512).half()",
        "",
        "return x.topk(8).indices",
        "return x.sort(descending=True, stable=True).indices[:, :8]",
    ),
    "shape_that_seldom_changes": ("torch.randint(100, (300,))", "", "return x.bincount()", None),
    "domain_that_is_seldom_left": ("torch.rand(40, 30)", "", "assert x[0, :2].max() > 0; return x * 2", None),
    "reshapes_its_input": ("torch.rand(40, 30)", "", "return x.unsqueeze_(0) * 2", None),
    "tensors_in_a_list": ("torch.rand(40, 30)", "self.w = [torch.randn(30).cuda()]", "return x * self.w[0]", None),
    "signal_dies_under_random_statistics": ("torch.rand(64, 32)", DEEP, "return self.net(x)", None),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_candidates_on_awkward_tasks(evaluator, name):
    inputs, init, forward, other = HONEST[name]
    reference = task(forward, inputs, init)
    assert_verdict(judge(evaluator, reference, f"ext.touch(); {other or forward}", init=init), "ok")
    evaluator.release(reference)


def test_triton_can_write_its_cache_although_it_was_imported_before_the_fork(evaluator):
    """Without it, torch.compile fails on every GPU."""
    top = "from triton.runtime.cache import get_cache_manager\nget_cache_manager('ab' * 32).put('text', 'name.txt')"
    writing = task("return x * 2", top=top)
    assert evaluator.prepare(writing).refusal is None
    evaluator.release(writing)
