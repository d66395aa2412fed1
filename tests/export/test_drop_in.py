import copy
import gc
import os
import pickle
import random
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from exporting import CANDIDATE, PACKS, PREPARATION, TASK, imported, kernel_calls, rendered
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from kernelagent.schema.preparation import Value
from kernelagent.schema.task import Task

pytestmark = [pytest.mark.filterwarnings("error:ModelNew falls back"), pytest.mark.usefixtures("no_gradients")]


@pytest.fixture
def fast():
    return imported(rendered())


@pytest.fixture
def model(fast):
    model = fast.ModelNew(16).eval()
    assert_candidate_runs(model)
    return model


def reference(model, *args):
    return model._exports[0].export.reference.task.Model.forward(model, *args)


def assert_candidate_runs(model, call=None):
    call = call or (lambda x: model(x, 2.0))
    x = torch.randn(4, 16)
    for _ in range(2):
        torch.testing.assert_close(call(x), reference(model, x, 2.0), check_stride=True)
    before = kernel_calls()
    torch.testing.assert_close(call(x), reference(model, x, 2.0), check_stride=True)
    assert kernel_calls() == before + 1


def assert_falls_back(model, reason, *args):
    args = args or (torch.randn(4, 16), 2.0)
    before = kernel_calls()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            torch.testing.assert_close(model(*args), reference(model, *args))
    [warning] = [each for each in caught if "falls back" in str(each.message)]
    assert reason in str(warning.message)
    assert kernel_calls() == before


def test_it_starts_as_the_reference_does(fast):
    torch.manual_seed(1)
    original = fast.EXPORT.reference.task.Model(16)
    torch.manual_seed(1)
    model = fast.ModelNew(floor=0, width=16).eval()
    assert_candidate_runs(model)
    torch.testing.assert_close(model.state_dict(), original.state_dict())


def other_weights(prefix=""):
    return {f"{prefix}linear.weight": torch.randn(16, 16), f"{prefix}linear.bias": torch.randn(16)}


def fused_step(model):
    with torch.enable_grad(), pytest.warns(match="gradients"):
        model(torch.randn(4, 16), 2.0).sum().backward()
    torch.optim.Adam(model.parameters(), lr=1, fused=True).step()


CHANGES = {
    "load": lambda model: model.load_state_dict(other_weights()),
    "assign": lambda model: model.load_state_dict(other_weights(), assign=True),
    "parent's load": lambda model: nn.Sequential(model).load_state_dict(other_weights("0.")),
    "child's load": lambda model: model.linear.load_state_dict(nn.Linear(16, 16).state_dict()),
    "in place": lambda model: model.linear.weight.mul_(-3),
    "new parameter": lambda model: setattr(model.linear, "bias", nn.Parameter(torch.randn(16))),
    "new data": lambda model: setattr(model.linear.bias, "data", torch.randn(16)),
    "new child": lambda model: setattr(model, "linear", nn.Linear(16, 16).eval()),
    "rounding": lambda model: model.bfloat16().float(),
    "child's rounding": lambda model: model.linear.bfloat16().float(),
    "through data": lambda model: model.linear.weight.data.add_(1),
    "misaligned": lambda model: setattr(model.linear.bias, "data", torch.randn(17)[1:]),
    "transposed": lambda model: setattr(model.linear.weight, "data", torch.randn(16, 16).t()),
    "optimizer": fused_step,
}


def test_new_weights_reach_the_candidate(model):
    for change in CHANGES.values():
        change(model)
        assert_candidate_runs(model)
        model.linear.weight.data.mul_(-1), model.linear.bias.data.add_(1)
        assert_candidate_runs(model)


def test_a_weight_that_is_viewed_otherwise_in_place_reaches_the_candidate(model):
    assert_candidate_runs(model)
    model.linear.weight.data = model.linear.weight.data.t()
    assert_candidate_runs(model)


def test_packed_weights_are_served_only_if_frozen_and_are_packed_again():
    model = imported(rendered(PACKS, lacks=["weights"])).ModelNew(16).eval()
    assert_falls_back(model, "frozen=True")
    model.frozen = True
    for change in ("load", "assign", "parent's load", "child's load", "new parameter", "new data", "rounding"):
        assert_candidate_runs(model)
        CHANGES[change](model)
    assert_candidate_runs(model)
    with torch.inference_mode():
        for assign in (True, False):
            model.load_state_dict(other_weights(), assign=assign)
            assert_candidate_runs(model)


def test_a_nan_is_the_references_where_the_candidate_would_hide_it():
    code = CANDIDATE.replace("return y.t()", "return y.t().nan_to_num()")
    model, x = imported(rendered(code, lacks=["nan"])).ModelNew(16).eval(), torch.randn(4, 16)
    assert_candidate_runs(model)
    x[1, 1] = torch.nan
    with pytest.warns(match="NaN"):
        assert model(x, 2.0)[1].isnan().all()


def test_only_one_instance_is_served_where_instances_disturb_each_other():
    fast = imported(rendered(lacks=["instances"]))
    assert_candidate_runs(first := fast.ModelNew(16).eval())
    assert_falls_back(fast.ModelNew(16).eval(), "second instance")
    with torch.inference_mode():
        assert_candidate_runs(first)


def test_tangents_and_vmap_are_the_references(model):
    x, direction = torch.randn(2, 4, 16)
    with warnings.catch_warnings(action="ignore"):
        for transform in (lambda f: torch.func.jvp(f, (x,), (direction,)), lambda f: torch.vmap(f)(x[None])):
            wanted = transform(lambda x: reference(model, x, 2.0))
            torch.testing.assert_close(transform(lambda x: model(x, 2.0)), wanted)
        with forward_ad.dual_level():
            assert forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction), 2.0)).tangent is not None


def test_threads_do_not_meet_in_the_workspace(model):
    inputs = torch.randn(200, 4, 16)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(lambda x: model(x, 2.0)), inputs))
    torch.testing.assert_close(torch.stack(outputs), reference(model, inputs, 2.0))


def test_the_weights_of_a_model_that_is_gone_or_has_moved_are_freed(fast):
    for end in (lambda models: models.clear(), lambda models: models[0].double()):
        models = [fast.ModelNew(16).eval()]
        assert_candidate_runs(models[0])
        storage = weakref.ref(models[0].linear.weight.untyped_storage())
        end(models)
        gc.collect(), gc.collect()
        assert storage() is None


@pytest.mark.parametrize("updates", [True, False])
def test_running_statistics_are_the_references(updates):
    source = "import torch\nModel = torch.nn.BatchNorm1d\nget_init_inputs = lambda: [16]\n"
    source += "get_inputs = lambda: [torch.randn(4, 16)]\n"
    body = "super().forward(x)" if updates else "torch.nn.functional.batch_norm(x, None, None, training=True)"
    code = f"import torch\nclass ModelNew(torch.nn.BatchNorm1d):\n    def forward(self, x): return {body}\n"
    preparation = PREPARATION.model_copy(
        update={"inputs": PREPARATION.inputs[:1], "written": [*dict(nn.BatchNorm1d(1).named_buffers())]}
    )
    fast = imported(rendered(code, task=Task(filename="t.py", source=source), preparation=preparation, mode="train"))
    model, plain = nn.Sequential(nn.BatchNorm1d(16)), nn.Sequential(nn.BatchNorm1d(16))
    fast.patch(model)
    with warnings.catch_warnings(action="ignore"):
        for call in (model, model, torch.compile(model, backend="aot_eager", fullgraph=True)):
            torch.testing.assert_close(call(x := torch.randn(4, 16)), plain(x))
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert fast.stats(model)["0"]["served"] == 2 * updates


def test_hooks_on_the_module_run_once_a_call(model):
    for register, served in ((model.register_forward_hook, 1), (nn.modules.module.register_module_forward_hook, 0)):
        seen, before = [], kernel_calls()
        with register(lambda module, *_, seen=seen: seen.append(module)), warnings.catch_warnings(action="ignore"):
            model(torch.randn(4, 16), 2.0)
        assert (seen.count(model), kernel_calls()) == (1, before + served)


def test_a_subclasss_own_forward_is_never_passed_over(fast):
    class Negated(fast.ModelNew):
        def forward(self, x, scale):
            return -super().forward(x, scale)

    model = Negated(16).eval()
    assert_candidate_runs(model, lambda x: -model(x, 2.0))


def test_it_heeds_tracing_and_the_default_dtype(model):
    model.raise_on_fallback = True
    assert_candidate_runs(model)
    x, refusal = torch.randn(4, 16), sys.modules[type(model).__module__].Unverified
    with pytest.raises(refusal, match="traced"), warnings.catch_warnings(action="ignore"):
        torch.jit.trace(lambda x: model(x, 2.0), x)
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(refusal, match="default dtype"):
            model(x, 2.0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("reason", "args"),
    [
        ("a shape", (torch.randn(5, 16), 2.0)),
        ("strides", (torch.randn(16, 4).t(), 2.0)),
        ("aligned", (torch.randn(65)[1:].view(4, 16), 2.0)),
        ("not the verified value", (torch.randn(4, 16), 3.0)),
        ("not of type float", (torch.randn(4, 16), torch.tensor(2.0))),
        ("argument mask", (torch.randn(4, 16), 2.0, torch.randn(16))),
        ("plain tensor", (torch.randn(4, 16).as_subclass(type("Marked", (torch.Tensor,), {})), 2.0)),
    ],
)
def test_other_inputs_fall_back_and_the_verified_ones_do_not(model, reason, args):
    assert_falls_back(model, reason, *args)
    assert_candidate_runs(model)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("eval mode", lambda model: model.train()),
        ("eval mode", lambda model: model.linear.train()),
        ("floor", lambda model: setattr(model, "floor", 0.5)),
        ("hooks on linear", lambda model: model.linear.register_forward_hook(lambda *call: call[2] + 1)),
        ("is a Tanh", lambda model: setattr(model, "linear", nn.Tanh().eval())),
    ],
)
def test_a_changed_model_falls_back(model, reason, change):
    change(model)
    assert_falls_back(model, reason)


def test_another_dtype_or_device_falls_back(model):
    assert_falls_back(copy.deepcopy(model).half(), "float16", torch.randn(4, 16).half(), 2.0)
    assert_falls_back(model.to("meta"), "meta", torch.randn(4, 16, device="meta"), 2.0)


def test_other_constructor_arguments_fall_back(fast, model):
    assert_falls_back(fast.ModelNew(16, floor=0.5).eval(), "constructor")


def test_autocast_falls_back(model):
    with torch.autocast("cpu"):
        assert_falls_back(model, "autocast")


def test_gradients_are_the_references_and_a_frozen_model_needs_no_no_grad(model):
    with torch.enable_grad():
        assert_candidate_runs(model.requires_grad_(False))
        x = torch.randn(4, 16, requires_grad=True)
        assert_falls_back(model, "gradients", x, 2.0)
        assert model(x, 2.0).requires_grad


def test_keywords_and_spelt_out_defaults(model):
    assert_candidate_runs(model, lambda x: model(scale=2.0, x=x, mask=None))
    assert_candidate_runs(model, lambda x: model(x, 2.0, None))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_weights_of_its_own(model, duplicate):
    twin = duplicate(model)
    twin.load_state_dict(other_weights())
    assert_candidate_runs(twin)
    assert_candidate_runs(model)


def test_inference_mode(fast):
    with torch.inference_mode():
        model = fast.ModelNew(16).eval()
        assert_candidate_runs(model)
        model.linear.weight.mul_(2)
        assert_candidate_runs(model)
        model.load_state_dict(other_weights(), assign=True)
        assert_candidate_runs(model)
    assert_candidate_runs(model)


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake", "_allow_non_fake_inputs": True}]
)
def test_make_fx_misses_no_work(fast, options):
    model, (x, other) = fast.ModelNew(16).eval(), torch.randn(2, 4, 16)

    def assert_traces():
        with warnings.catch_warnings(action="ignore"):
            graph = make_fx(lambda x: model(x, 2.0), **options)(x)
        torch.testing.assert_close(graph(other), reference(model, other, 2.0))

    assert_traces()
    assert_candidate_runs(model)
    assert_traces()
    with FlopCounterMode(display=False) as counter, pytest.warns(match="hooks on all modules"):
        model(x, 2.0)
    assert counter.get_total_flops() == 2 * 4 * 16 * 16
    assert_traces()


def test_the_users_process_is_left_as_it_was():
    def state():
        switches = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), torch.is_grad_enabled()
        return torch.get_rng_state().tolist(), random.getstate(), switches, dict(os.environ), "parts" in sys.modules

    meddling = (
        "import os, random\nrandom.seed(3)\ntorch.manual_seed(3)\nos.environ['MEDDLED'] = '1'\n"
        "torch.backends.cudnn.benchmark = True\ntorch.set_float32_matmul_precision('high')\n"
    )
    imported(rendered())  # PyTorch's own first imports set some variables.
    before = state()
    fast = imported(rendered(CANDIDATE + meddling, task=TASK.model_copy(update={"source": TASK.source + meddling})))
    assert state() == before
    model, x = fast.ModelNew(16).eval(), torch.randn(4, 16)
    before = state()
    model(x, 2.0)
    assert state() == before


def test_nested_values_a_config_object_and_an_input_that_starts_off_alignment():
    source = """import dataclasses, torch

@dataclasses.dataclass
class Config:
    gain: float

class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gain = config.gain

    def forward(self, batch):
        return {"y": (batch["x"] * self.gain).t(), "by": "reference"}

get_inputs = lambda: [{"x": torch.randn(7)[1:].view(2, 3)}]
get_init_inputs = lambda: [Config(2.0)]
"""
    code = source.replace("class Model", "class ModelNew").replace(
        '.t(), "by": "reference', '.t().contiguous(), "by": "it'
    )
    preparation = PREPARATION.model_copy(
        update={
            "inputs": [Value(name="inputs[0]['x']", dtype="float32", shape=[2, 3], strides=[3, 1])],
            "outputs": [Value(name="output['y']", dtype="float32", shape=[3, 2], strides=[1, 3])],
        }
    )
    fast = imported(rendered(code, task=TASK.model_copy(update={"source": source}), preparation=preparation))
    config, x = type("Config", (), {})(), torch.randn(7)[1:].view(2, 3)
    config.gain = 2.0
    model = fast.ModelNew(config).eval()
    for _ in range(2):
        output = model({"x": x})
        assert output["by"] == "it"
        torch.testing.assert_close(output["y"], (x * 2).t(), check_stride=True)
    with pytest.warns(match="shape"):
        assert model({"x": x[:1]})["by"] == "reference"


def test_an_object_among_the_inputs_is_compared_by_its_content():
    source = """import torch

class Options:
    def __init__(self):
        self.level = 1

class Model(torch.nn.Module):
    def forward(self, options):
        return "reference"

get_inputs = lambda: [Options()]
"""
    code = source.replace("class Model", "class ModelNew").replace("reference", "candidate")
    inputs = [Value(name="inputs[0]", dtype="Options", literal="<Options object at 0x1>")]
    task = TASK.model_copy(update={"source": source})
    fast = imported(
        rendered(code, task=task, preparation=PREPARATION.model_copy(update={"inputs": inputs, "outputs": []}))
    )
    model, options = fast.ModelNew().eval(), fast.EXPORT.reference.task.Options()
    assert model(options) == "candidate"
    options.level = 2
    with pytest.warns(match="not the verified value"):
        assert model(options) == "reference"


def export_of(body, candidate_body, inputs="torch.randn(4)", outputs=("output",)):
    source = f"""import collections, dataclasses, torch
Pair = collections.namedtuple("Pair", "low high")

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = [torch.ones(4)]
        self.register_buffer("order", torch.arange(4))

    def forward(self, x, y=None):
        return {body}

get_inputs = lambda: [{inputs}]
"""
    code = source.replace("class Model", "class ModelNew").replace(body, candidate_body)
    names = {"inputs": [f"inputs[{index}]" for index in range(inputs.count(",") + 1)], "outputs": outputs}
    values = {key: [Value(name=name, dtype="float32", shape=[4], strides=[1]) for name in names[key]] for key in names}
    task = TASK.model_copy(update={"source": source})
    return imported(rendered(code, task=task, preparation=PREPARATION.model_copy(update=values))).ModelNew().eval()


def test_the_output_has_the_references_classes_and_order():
    names = ["output[0]['a']", "output[0]['b']", "output[1]"]
    model = export_of("Pair(collections.OrderedDict(a=x, b=-x), x)", '[{"b": -x, "a": x}, x]', outputs=names)
    for _ in range(4):
        low = model(x := torch.randn(4)).low
        assert type(low).__name__ == "OrderedDict"
        torch.testing.assert_close(list(low.values()), [x, -x])


def test_a_tensor_that_the_task_passes_twice_must_be_one():
    model, x = export_of("x * y", "x * x", "x := torch.randn(4), x"), torch.randn(4)
    for _ in range(3):
        torch.testing.assert_close(model(x, x), x * x)
    with pytest.warns(match="not the same tensor"):
        torch.testing.assert_close(model(x, -x), -x * x)


def test_a_candidate_that_ignores_a_checkpoints_buffer_is_caught():
    model = export_of("x[self.order]", "x.clone()")
    model.load_state_dict({"order": torch.arange(4).flip(0)})
    with pytest.warns(match="disagrees"):
        assert model(torch.arange(4.0)).tolist() == [3, 2, 1, 0]


def test_a_tensor_in_a_list_is_watched():
    model, x = export_of("x * self.tables[0]", "self.tables[0] * x"), torch.randn(4)
    for change in (lambda: None, lambda: model.tables[0].mul_(2), lambda: model.tables.__setitem__(0, x)):
        change()
        for _ in range(3):
            torch.testing.assert_close(model(x), x * model.tables[0])


def test_weights_off_alignment_get_a_warning_whose_remedy_ends_the_copies(model):
    model.linear.weight.data = torch.randn(257)[1:].view(16, 16)
    with pytest.warns(UserWarning, match="copies weights in every call") as caught:
        assert_candidate_runs(model)
    exec(str(caught[0].message).partition("run: ")[2], {"model": model})
    with warnings.catch_warnings(action="error"):
        assert_candidate_runs(model)
