import pytest
import torch
from exporting import correct, imported, rendered, run_of

from kernelagent.export.rendering import render_module
from kernelagent.schema.preparation import Form, Formula, ListedSize, Preparation, Span, Value
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import SizeTiming

pytestmark = pytest.mark.usefixtures("no_gradients")

SOURCE = """import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4))

    def forward(self, rows, half, length):
        return rows * self.weight

def get_inputs(batch=2, seq=8):
    return [torch.randn(batch * seq, 4), torch.randn(seq // 2), seq + 1]
"""
CODE = SOURCE.replace("Model", "ModelNew").replace("rows * self.weight", "(rows * self.weight).t().contiguous().t()")
ROWS = [Formula(keywords=["batch", "seq"], factor=1), Formula(offset=4)]


def values(batch, seq, dtype):
    rows = Value(name="inputs[0]", dtype=dtype, shape=[batch * seq, 4], strides=[4, 1])
    half = Value(name="inputs[1]", dtype=dtype, shape=[seq // 2], strides=[1])
    length = Value(name="inputs[2]", dtype="int", literal=str(seq + 1))
    return {"inputs": [rows, half, length], "outputs": [rows.model_copy(update={"name": "output"})]}


def preparation(dtype="float32"):
    return Preparation(
        **values(8, 2, dtype),
        weights=[Value(name="weight", dtype=dtype, shape=[4])],
        sizes=[
            ListedSize(size={"batch": b, "seq": s}, baselines_ms={"eager": 1}, **values(b, s, dtype))
            for b, s in ((8, 2), (1, 32))
        ],
        spans={"batch": Span(low=1, high=8), "seq": Span(low=2, high=32, step=2)},
        max_product=64,
        forms=[
            Form(name="inputs[0]", shape=ROWS, contiguous=True),
            Form(name="inputs[1]", shape=[None], contiguous=True),
            Form(name="inputs[2]", value=Formula(keywords=["seq"], factor=1, offset=1)),
            Form(name="output", shape=ROWS, strides=[Formula(offset=4), Formula(offset=1)]),
        ],
    )


def strict(source=SOURCE, dtype=None):
    task = Task(filename="rows.py", source=source)
    fast = imported(rendered(CODE, task=task, preparation=preparation(dtype or "float32"), dtype=dtype))
    model = fast.ModelNew().eval()
    model.raise_on_fallback = True
    return fast, model


def test_it_serves_exactly_the_verified_range():
    fast, model = strict()
    for batch in range(1, 11):
        for seq in [*range(1, 36), 6, 8, 6, 8]:
            inputs = fast.EXPORT.reference.task.get_inputs(batch, seq)
            if batch <= 8 and 2 <= seq <= 32 and seq % 2 == 0 and batch * seq <= 64:
                torch.testing.assert_close(model(*inputs), inputs[0] * model.weight, check_stride=True)
            else:
                with pytest.raises(fast.Unverified, match=r"outside the verified range .*seq 2 to 32 in steps of 2"):
                    model(*inputs)


def test_dimensions_must_agree_with_each_other_and_only_used_strides_count():
    fast, model = strict()
    for reason, inputs in {
        r"inputs\[1\] has a shape": (torch.randn(12, 4), torch.randn(4), 7),
        r"inputs\[0\] has a shape": (torch.randn(12, 1), torch.randn(3), 7),
        "strides": (torch.randn(12, 8)[:, :4], torch.randn(3), 7),
        "a shape": (torch.randn(13, 4), torch.randn(3), 7),
    }.items():
        with pytest.raises(fast.Unverified, match=reason):
            model(*inputs)
    assert model(torch.randn(4, 4), torch.randn(9)[::9], 3).shape == (4, 4)


def test_with_neither_a_formula_nor_an_example_only_listed_sizes_are_served():
    fast, model = strict(SOURCE.replace("    return [", "    torch.rand(1).item()\n    return ["))
    assert model(*fast.EXPORT.reference.task.get_inputs(1, 32)).shape == (32, 4)
    with pytest.raises(fast.Unverified, match="not listed"):
        model(*fast.EXPORT.reference.task.get_inputs(1, 30))


def test_a_run_in_another_dtype():
    fast, model = strict(dtype="bfloat16")
    rows, half, length = fast.EXPORT.reference.task.get_inputs()
    with pytest.raises(fast.Unverified, match=r"weight is torch.float32, not torch.bfloat16"):
        model(rows, half, length)
    output = model.bfloat16()(rows.bfloat16(), half.bfloat16(), length)
    torch.testing.assert_close(output, rows.bfloat16() * model.weight, rtol=0, atol=0)


def test_the_header_gives_the_range_each_size_the_memory_and_the_packages():
    known = preparation()
    sizes = [SizeTiming(size=each.size, **dict(correct(x))) for each, x in zip(known.sizes, (8, 0.5), strict=True)]
    verdict = correct().model_copy(update={"sizes": sizes, "extra_bytes": 3 << 20})
    task = Task(filename="rows.py", source="import einops.layers, os, near\n", helpers={"near.py": ""})
    run = run_of((CODE, verdict), task=task, preparation=known, dtype="bfloat16")
    header = render_module(run, run.best, run.bench, verdict).partition("\n\n")[0]
    for fact in [
        "batch 1 to 8, seq 2 to 32 in steps of 2, while their product is at most 64",
        "At batch=8 seq=2: 0.125 ms, 8.00x",
        "slower than PyTorch at batch=1 seq=32",
        "3 MiB",
        "imports: einops.",
        ".to(torch.bfloat16)",
    ]:
        assert fact in header


@pytest.mark.parametrize("is_patched", [True, False])
def test_an_attribute_that_differs_is_safe_at_an_unlisted_size_that_reads_it(is_patched):
    source = SOURCE.replace("        self.weight =", "        self.pad, self.index = 0.0, 0\n        self.weight =")
    fast, model = strict(source.replace("* self.weight", "* self.weight + (self.pad if len(rows) % 8 else 0)"))
    model = fast.EXPORT.reference.task.Model().eval() if is_patched else model
    model.pad, model.index = 1.0, 3
    assert not is_patched or fast.patch(model, raise_on_fallback=True) == [""]
    with torch.inference_mode():
        for _ in range(3):
            assert model(*fast.EXPORT.reference.task.get_inputs(3, 8)).shape == (24, 4)
            with pytest.raises(fast.Unverified, match=r"pad is not the verified one"):
                model(*fast.EXPORT.reference.task.get_inputs(3, 6))
        model.pad = 0.0
        assert model(*fast.EXPORT.reference.task.get_inputs(3, 6)).shape == (18, 4)
