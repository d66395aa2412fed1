"""The export of a --backward run, as training loops use it."""

import contextlib
import copy
import gc
from pathlib import Path

import pytest
import torch
from exporting import CANDIDATE, PREPARATION, ROWS, correct, imported, kernel_calls, rendered, run_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from kernelagent.export.writing import export
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.schema.preparation import Form, ListedSize, Span, Value
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task

pytestmark = pytest.mark.filterwarnings("error:ModelNew falls back")

WEIGHTS = """
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(16))
        self.base = torch.nn.Parameter(torch.rand(16), requires_grad=False)
"""
TASK = Task(
    filename="gated.py",
    source=f"""import torch
class Model(torch.nn.Module):{WEIGHTS}
    def forward(self, x, residual, shift):
        y = ((x + residual) * self.gain + shift * self.base).tanh()
        return y, y.detach().sum(1, keepdim=True).expand(-1, 16).contiguous()

def get_inputs(rows=4):
    return [torch.randn(rows, 16) for _ in range(3)]

NO_GRADIENT = [2]
SKIP_VARIANTS = ["signed", "large", "ties"]
""",
)
# It saves inputs, an output and a tensor of its own, which it uses up. Two gradients are one tensor, and transposed.
KERNEL = f"""{CANDIDATE.partition("class ModelNew")[0]}
class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, shift, gain, base):
        extension.finish(0, 0, 1.0)
        y = ((x + residual) * gain + shift * base).tanh()
        ctx.save_for_backward(x, residual, gain, y, y + 1)
        return y, y.sum(1, keepdim=True).repeat(1, 16)

    @staticmethod
    def backward(ctx, up, _):
        extension.finish(0, 0, 1.0)
        assert not torch.is_autocast_enabled(up.device.type)
        x, residual, gain, y, spare = ctx.saved_tensors
        inner = spare.data.mul_(1 - y).mul_(up)
        both = (inner * gain).t().contiguous().t()
        return both, both, None, (inner * (x + residual)).sum(0), None

class ModelNew(torch.nn.Module):{WEIGHTS}
    def forward(self, x, residual, shift):
        return Gated.apply(x, residual, shift, self.gain, self.base)
"""
NAMES = ["inputs[0]", "inputs[1]", "inputs[2]", "output[0]", "output[1]"]
VALUES = [Value(name=name, dtype="float32", shape=[4, 16], strides=[16, 1]) for name in NAMES]
KNOWN = PREPARATION.model_copy(
    update={
        "inputs": VALUES[:3],
        "outputs": VALUES[3:],
        "gradients": ["inputs[0]", "inputs[1]", "gain"],
        "upstream": ["output[0]"],
        "spans": {"rows": Span(low=2, high=40)},
        "sizes": [ListedSize(size={"rows": 4}, inputs=VALUES[:3], outputs=VALUES[3:])],
        "forms": [Form(name=name, shape=ROWS, contiguous=True) for name in NAMES],
    }
)


class Net(nn.ModuleList):
    reentrant = None

    def forward(self, x):
        for layer in self:
            inputs = x.sin(), x, x.detach().cos()
            y, total = (
                layer(*inputs) if self.reentrant is None else checkpoint(layer, *inputs, use_reentrant=self.reentrant)
            )
            x = y * 2 + total
        return x


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("export")):
        return imported(rendered(KERNEL, task=TASK, preparation=KNOWN, backward=True))


@pytest.fixture
def nets(fast):
    torch.compiler.reset()
    plain = Net(fast.EXPORT.reference.task.Model() for _ in range(2))
    fast.patch(model := copy.deepcopy(plain))
    with torch.no_grad():
        model(torch.randn(4, 16))
    return model, plain


def assert_trains(call, model, plain, calls=8, rows=4):
    """Two batches add up in .grad under a loss scaler, and then the weights move."""
    x, found, before = torch.randn(2, rows, 16), [], kernel_calls()
    for forward, module in ((call, model), (plain, plain)):
        optimizer, scaler = torch.optim.SGD(module.parameters(), 0.1), torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        batches = [batch.clone().requires_grad_() for batch in x]
        for loss in [forward(batch).square().mean() for batch in batches]:
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        found.append([[batch.grad / 2**16 for batch in batches], [(w, w.grad) for w in module.parameters()]])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert kernel_calls() - before == calls


@pytest.mark.parametrize(("reentrant", "calls"), [(None, 8), (False, 12), (True, 12)])
def test_gradients_reach_the_users_parameters(nets, reentrant, calls):
    nets[0].reentrant = reentrant
    for rows in (4, 7):
        assert_trains(nets[0], *nets, calls, rows)


@pytest.mark.parametrize(("backend", "reentrant", "calls"), [("inductor", None, 8), ("aot_eager", False, 12)])
def test_it_compiles_to_one_graph_for_the_range(fast, nets, backend, reentrant, calls):
    nets[0].reentrant = reentrant
    compiled = torch.compile(nets[0], fullgraph=True, dynamic=True, backend=backend)
    assert_trains(compiled, *nets, calls, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains(compiled, *nets, calls, 23)
        compiled(torch.randn(5, 16, requires_grad=True))
    gc.collect()
    assert not fast.EXPORT._graphs


def test_distributed_data_parallel(nets, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel, reduced = nn.parallel.DistributedDataParallel(nets[0], gradient_as_bucket_view=True), []

        def reduce(_, bucket):
            reduced.extend(bucket.parameters())
            return (
                torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda x: x.value()[0])
            )

        parallel.register_comm_hook(None, reduce)
        for _ in range(2):
            assert_trains(parallel, *nets)
        assert set(reduced) == {layer.gain for layer in nets[0]}
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("compiles", [False, True])
def test_a_gradient_that_was_not_verified_is_the_references(fast, nets, compiles):
    fast._WARNED.clear()
    call = torch.compile(nets[0], fullgraph=True, backend="eager") if compiles else nets[0]
    with pytest.warns(match=r"inputs\[2\] needs a gradient"):
        nets[0][0](x := torch.randn(4, 16), x, shift := torch.randn(4, 16, requires_grad=True))[0].sum().backward()
    assert shift.grad.any()
    for net in nets:
        net.requires_grad_()
    with pytest.warns(match="base needs a gradient"):
        assert_trains(call, *nets, calls=0)


def test_a_second_pass_or_derivative_is_right_or_an_error(nets):
    (model, plain), x = nets, torch.randn(4, 16, requires_grad=True)
    (wanted,) = torch.autograd.grad(plain(x).sum(), x)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss = model(x).sum()
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], wanted)
        assert torch.is_autocast_enabled("cpu")
    with pytest.raises(RuntimeError, match="second pass"):
        loss.backward()
    loss = torch.compile(model, fullgraph=True, backend="eager")(x).sum()
    for _ in range(2):
        torch.testing.assert_close((found := torch.autograd.grad(loss, x, create_graph=True))[0], wanted)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        found[0].sum().backward()


def test_the_export_passes_the_judge_and_no_other_holds_its_code(environment):
    run = run_of((KERNEL, correct()), task=TASK, backward=True)
    evaluator = LocalEvaluator("cpu", JudgeSettings(baseline="eager", backward=True))
    exported = export(run, Path("fast.py"), open_evaluator=lambda: evaluator)
    assert exported.verdict.status == "ok" and not any("reference" in each for each in exported.warnings)
    assert "TrainingExport" in exported.path.read_text() and "TrainingExport" not in rendered()
