"""The export as an operator: under torch.compile and torch.export."""

import copy

import pytest
import torch
from exporting import ANY_SIZE, PACKS, PREPARATION, SIZED, Stack, imported, kernel_calls, rendered
from torch import nn
from torch.autograd import forward_ad

from kernelagent.schema.preparation import Value
from kernelagent.schema.task import Task

pytestmark = [pytest.mark.filterwarnings("error:ModelNew falls back"), pytest.mark.usefixtures("no_gradients")]


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("export"))
        return imported(rendered(ANY_SIZE, **SIZED))


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def patched(fast, layers=3, **options):
    plain = Stack(fast.EXPORT.reference.task.Model(16) for _ in range(layers)).eval()
    fast.patch(model := copy.deepcopy(plain), **options)
    return model, plain


def recording(graphs):
    return lambda graph, _: graphs.append([str(node.target) for node in graph.graph.nodes]) or graph


def assert_served(call, plain, rows=4):
    call(x := torch.randn(rows, 16))
    before = kernel_calls()
    torch.testing.assert_close(call(x), plain(x))
    assert kernel_calls() == before + len(plain)


def test_inductor_makes_one_graph_for_the_range_which_reads_the_weights_as_they_are(fast):
    model, plain = patched(fast, raise_on_fallback=True)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    assert_served(compiled, plain, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for each in (model, plain):
            each[1].linear.weight.data.add_(0.1)
        for rows in (2, 23, 40):
            assert_served(compiled, plain, rows)


def test_what_was_not_verified_compiles_to_the_reference(fast):
    (model, plain), graphs = patched(fast, 1), []
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=recording(graphs))
    assert_served(compiled, plain)
    with pytest.warns(match="outside the verified range"):
        torch.testing.assert_close(compiled(x := torch.randn(41, 16)), plain(x))
    model[0].floor = plain[0].floor = 0.5
    with pytest.warns(match="floor"):
        torch.testing.assert_close(compiled(x := torch.randn(4, 16)), plain(x))
    model[0].floor = plain[0].floor = 0.0
    for each in (model, plain):
        each[0].linear = nn.Tanh().eval()
    with pytest.warns(match="linear"):
        torch.testing.assert_close(compiled(x), plain(x))
    assert [any("kernelagent" in target for target in graph) for graph in graphs] == [True, False, False, False]


def test_gradients_and_tangents_in_a_compiled_parent_are_the_references(fast):
    (model, plain), x = patched(fast, 1), torch.randn(4, 16)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with pytest.warns(match="gradients"), torch.enable_grad():
        assert compiled(x).requires_grad
    assert_served(compiled, plain)
    with pytest.warns(match="tangents"), forward_ad.dual_level():
        torch.testing.assert_close(compiled(x), plain(x))


def test_layers_that_are_compiled_one_by_one_share_a_graph(fast):
    (model, plain), graphs = patched(fast, 10), []
    backend = recording(graphs)
    for layer in model:
        layer.compile(fullgraph=True, backend=backend)
    assert_served(model, plain)
    assert len(graphs) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_the_kernel_over_the_range(fast, strict):
    model, plain = patched(fast, 2, raise_on_fallback=True)
    shapes = [{0: torch.export.Dim("rows", min=2, max=40)}]
    torch.export.save(torch.export.export(model, (torch.randn(4, 16),), dynamic_shapes=shapes, strict=strict), "a.pt2")
    assert_served(torch.export.load("a.pt2").module(), plain, 9)


def test_opcheck(fast):
    weights = [torch.randn(16, 16), torch.randn(16)]
    operator = getattr(torch.ops.kernelagent, fast.VERIFIED.operator).default
    torch.library.opcheck(operator, ([torch.randn(6, 16)], weights, [], [6], 0, "", True))


def test_frozen_weights_are_packed_again_in_a_compiled_parent():
    fast = imported(rendered(PACKS, lacks=["weights"], **SIZED))
    with torch.inference_mode():
        model, plain = patched(fast, 2, frozen=True)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_served(compiled, plain)
        model.load_state_dict((plain := patched(fast, 2)[1]).state_dict())
        assert_served(compiled, plain)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_task_with_autocast_is_served_under_that_autocast_alone(backend):
    half = [PREPARATION.outputs[0].model_copy(update={"dtype": "bfloat16"})]
    preparation = PREPARATION.model_copy(update={"autocast": "bfloat16", "outputs": half})
    code = ANY_SIZE.replace("y = weight @ x.t()", "y = (half := weight @ x.t())").replace(
        "y.t()", "y.t().type_as(half)"
    )
    model, plain = patched(imported(rendered(code, preparation=preparation)), 1)
    call, x = torch.compile(model[0], fullgraph=True, backend=backend) if backend else model[0], torch.randn(4, 16)
    with torch.autocast("cpu", torch.bfloat16):
        call(x, 2.0)
        before = kernel_calls()
        torch.testing.assert_close(call(x, 2.0), plain[0](x, 2.0), atol=0.03, rtol=0.02)
    with pytest.warns(match="not called under autocast to torch.bfloat16"):
        for enabled in (True, False):
            with torch.autocast("cpu", torch.float16, enabled=enabled):
                torch.testing.assert_close(call(x, 2.0), plain[0](x, 2.0))
    assert kernel_calls() == before + 1


def test_a_written_input_and_the_references_containers():
    source = """import collections, torch
Pair = collections.namedtuple("Pair", "low high")

class Model(torch.nn.Module):
    def forward(self, x):
        return Pair({"a": x.mul_(2) + 1}, None), x

get_inputs = lambda: [torch.randn(4)]
"""
    code = source.replace("class Model", "class ModelNew").replace("return Pair", "return ")
    values = [
        Value(name=x, dtype="float32", shape=[4], strides=[1]) for x in ("inputs[0]", "output[0][0]['a']", "output[1]")
    ]
    preparation = PREPARATION.model_copy(
        update={"inputs": values[:1], "outputs": values[1:], "written_inputs": ["inputs[0]"]}
    )
    fast = imported(rendered(code, task=Task(filename="t.py", source=source), preparation=preparation))
    model, x = fast.ModelNew().eval(), torch.ones(4)
    model.raise_on_fallback = True
    pair, same = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert (x.tolist(), pair.low["a"].tolist(), pair.high, same.tolist()) == ([2] * 4, [3] * 4, None, [2] * 4)
    torch.library.opcheck(
        getattr(torch.ops.kernelagent, fast.VERIFIED.operator).default, ([], [], [x], [], 0, "", True)
    )
