import copy
import inspect
import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from exporting import CANDIDATE, PACKS, PREPARATION, TASK, imported, kernel_calls, rendered
from torch import nn

from kernelagent.sandbox.judge.qualify.sources import class_sources
from kernelagent.schema.task import Task

pytestmark = [pytest.mark.filterwarnings("error:ModelNew falls back"), pytest.mark.usefixtures("no_gradients")]

BLOCK = """import torch
from types import SimpleNamespace

def squash(x):
    return torch.relu(x)

class Block(torch.nn.Module):
    def __init__(self, config, layer_idx=0):
        super().__init__()
        self.config, self.layer_idx, self.act, self._gain = config, layer_idx, squash, 1
        self.linear = torch.nn.Linear(config.width, config.width)
        self.after = torch.nn.Identity()
        self.register_buffer("table", torch.ones(16), persistent=False)

    def forward(self, x, *, scale=1.0, cache=None, **options):
        if cache is not None:
            cache[self.layer_idx] = x
        return self.after(self.act(self.linear(x) * scale * self.config.gain * self._gain)) * self.table

make_config = lambda **changes: SimpleNamespace(**{"width": 16, "gain": 1, "name": "one"} | changes)
"""
REST = """
get_inputs = lambda: [torch.randn(4, 16), 2.0]
get_init_inputs = lambda: [make_config()]
"""
SUBCLASS = """
class Model(Block):
    def forward(self, x, scale):
        return super().forward(x, scale=scale, quick=True)
"""
WRAPPER = """
class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.block = Block(config)

    def forward(self, x, scale):
        return self.block(x, scale=scale, quick=True)
"""
CODE = CANDIDATE.replace("self, width, floor=0.0", "self, config, width=16")


class Stack(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = x + layer(x=x, scale=2.0, cache=None, quick=True)
        return x


def module_of(source, monkeypatch):
    module = ModuleType("users_blocks")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(source, vars(module))
    return module


@pytest.fixture
def user(monkeypatch):
    return module_of(BLOCK, monkeypatch)


def export(model=SUBCLASS, code=CODE, installed=False, **details):
    source = f"import torch\nfrom users_blocks import Block, make_config\n{model}{REST}"
    task = Task(filename="block.py", source=source, helpers={} if installed else {"users_blocks.py": BLOCK})
    return imported(rendered(code, task=task, **details))


def stack_of(user, count=3):
    return Stack([user.Block(user.make_config(name="another"), index) for index in range(count)]).eval()


def assert_patched_like(model, original, call=None):
    x = torch.randn(4, 16)
    for _ in range(4):
        before = kernel_calls()
        torch.testing.assert_close((call or model)(x), original(x))
    assert kernel_calls() == before + len(model)


@pytest.mark.parametrize(("form", "installed"), [(SUBCLASS, True), (SUBCLASS, False), (WRAPPER, False)])
def test_each_layer_gets_the_kernel_and_stays_what_it_was(user, form, installed):
    fast, model = export(form, installed=installed), stack_of(user)
    model[2].linear.weight = model[0].linear.weight
    model[1].register_forward_hook(lambda _, __, output: output * 3)
    original, layers, weights = copy.deepcopy(model), list(model), list(model.parameters())
    assert fast.patch(model) == fast.patch(model) == ["0", "1", "2"]
    assert_patched_like(model, original)
    assert list(model) == layers and list(map(id, model.parameters())) == list(map(id, weights))
    assert (repr(model), list(model.state_dict())) == (repr(original), list(original.state_dict()))
    assert isinstance(model[2], user.Block) and model[2].layer_idx == 2
    assert inspect.signature(model[0].forward) == inspect.signature(original[0].forward)
    instances = [each for pool in fast.EXPORT.pools.values() for each in pool.free.values()]
    assert {each.module.gemm.weight.data_ptr() for each in instances} == {x.linear.weight.data_ptr() for x in model}


def test_exports_chain_and_each_counts_and_goes_on_its_own():
    def five_rows(values):
        return [x.model_copy(update={"shape": [5, 16]}) if x.shape else x for x in values]

    other = PREPARATION.model_copy(update={key: five_rows(getattr(PREPARATION, key)) for key in ("inputs", "outputs")})
    older, newer = imported(rendered()), imported(rendered(CANDIDATE.replace("(16, 4)", "(16, 5)"), preparation=other))
    plain = (kind := older.EXPORT.reference.task.Model)(16).eval()
    model = copy.deepcopy(plain)
    assert older.patch(model) == newer.patch(model) == [""]
    with pytest.warns(match="shape") as caught:
        for rows in (4, 5, 5, 6, 7):
            torch.testing.assert_close(model(x := torch.randn(rows, 16), 2.0), plain(x, 2.0))
    assert len(caught) == 1 and type(type(model)(16)) is kind
    fallbacks = {"inputs[0] has a shape that was not verified": 2}
    assert [each.stats(model) for each in (older, newer)] == [
        {"": {"served": n, "fallbacks": fallbacks}} for n in (1, 2)
    ]
    assert older.unpatch(model) == [""] and older.stats(model) == {}
    model(torch.randn(5, 16), 2.0)
    assert newer.stats(model)[""]["served"] == 3
    newer.unpatch(model)
    assert type(model) is kind and vars(model).keys() == vars(plain).keys()


def test_a_forward_on_the_instance_does_not_bypass_the_patch_unseen(user):
    fast, original = export(), stack_of(user, 1)
    model = copy.deepcopy(original)
    model[0].forward = model[0].forward  # As a hook of accelerate's leaves it.
    fast.patch(model, raise_on_fallback=True)
    assert_patched_like(model, original)
    inner = model[0].forward
    model[0].forward = lambda **kwargs: inner(**kwargs)
    assert_patched_like(model, original)
    model[0].forward = user.Block.forward.__get__(model[0])
    with pytest.raises(fast.Unverified, match="set on the instance"):
        model(torch.randn(4, 16))


def test_skipped_variants_are_named(user):
    fast = export(preparation=PREPARATION.model_copy(update={"skipped_variants": ["signed"]}))
    with pytest.warns(match="signed .*SKIP_VARIANTS"):
        fast.patch(stack_of(user, 1))


def test_what_may_follow_a_patch(user):
    model, other = stack_of(user).double(), stack_of(user)
    with torch.inference_mode():
        export().patch(model, raise_on_fallback=True)
        model.float().load_state_dict(other.state_dict())
        assert_patched_like(model, other)
    assert_patched_like(model, other)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict((third := stack_of(user)).state_dict())
        assert_patched_like(twin, third)


LOOK_ALIKES = {
    "config.gain is 2, where the verified one is 1": lambda block: setattr(block.config, "gain", 2),
    "_gain is 2": lambda block: setattr(block, "_gain", 2),
    "act is tanh": lambda block: setattr(block, "act", torch.tanh),
    "after is a Tanh, not a Identity": lambda block: setattr(block, "after", nn.Tanh()),
    r"linear.weight has shape \[8, 16\]": lambda block: setattr(block, "linear", nn.Linear(16, 8)),
    "weights differ in linear.bias": lambda block: setattr(block.linear, "bias", None),
    "table has other values": lambda block: block.table.mul_(1.01),
    "linear.forward is <lambda>": lambda block: setattr(block.linear, "forward", lambda x: x),
    "submodules are linear, after, more": lambda block: setattr(block, "more", nn.Tanh()),
}


def test_a_look_alike_is_left_alone(user):
    fast = export(installed=True)
    for reason, change in LOOK_ALIKES.items():
        model = stack_of(user, 2)
        change(model[0])
        with pytest.raises(ValueError, match=f"0: its {reason}"):
            fast.patch(Stack([model[0]]))
        assert fast.patch(model) == ["1"] and type(model[0]) is user.Block


def test_what_would_prevent_a_patch_is_noticed_after_one(user):
    fast, x = export(installed=True), torch.randn(4, 16)
    changes = {
        "config.gain is 1.0001": lambda block: setattr(block.config, "gain", 1.0001),
        "config.gain is 3": lambda block: setattr(block, "config", user.make_config(gain=3)),
        "_gain is 1.0001": lambda block: setattr(block, "_gain", 1.0001),
        "table has other values": lambda block: block.table.mul_(1.0001),
        "linear.forward is <lambda>": lambda block: setattr(block.linear, "forward", lambda x: x),
    }
    for reason, change in changes.items():
        fast.patch(model := stack_of(user, 1), raise_on_fallback=True)
        model[0].layer_idx, model[0].config.name = 7, "never read"
        for _ in range(3):
            model(x)
        change(model[0])
        with pytest.raises(fast.Unverified, match=reason):
            model(x)


def test_a_default_that_the_reference_fills_in_is_no_cache(monkeypatch):
    lazy = BLOCK.replace("squash, 1", "squash, None").replace(
        "if cache is", "self._gain = self._gain or 1\n        if cache is"
    )
    model = stack_of(module_of(lazy, monkeypatch), 2)
    model[0]._gain = 2
    assert export(installed=True).patch(model) == ["1"]


def test_a_cache_that_the_reference_fills_is_no_difference(monkeypatch):
    source = BLOCK.replace("self.after = ", "self.calls, self.ones = 0, None\n        self.after = ").replace(
        "        if cache is", "        self.calls += 1\n        self.ones = self.ones or [1]\n        if cache is"
    )
    original = stack_of(module_of(source, monkeypatch))
    original(torch.randn(4, 16))
    export(installed=True).patch(model := copy.deepcopy(original))
    for _ in range(2):
        assert_patched_like(model, original)
        model.load_state_dict(original.state_dict())


@pytest.mark.parametrize(
    ("old", "new", "is_the_same"),
    [
        ("    return torch", "    # Why.\n\n    return torch", True),
        ("* ONE", "/ ONE", False),
        ("1.0\n", "1.0001\n", False),
    ],
)
def test_a_package_that_was_edited_after_the_export(monkeypatch, old, new, is_the_same):
    def installed(source, file):
        Path(file).write_text(source)
        module = module_of(compile(source, str(Path(file).resolve()), "exec"), monkeypatch)
        module.__file__ = str(Path(file).resolve())
        return module

    source = "ONE = 1.0\n" + BLOCK.replace("relu(x)", "relu(x) * ONE")
    sources = class_sources(stack_of(installed(source, "before.py"), 1)[0])
    user = installed(source.replace(old, new), "after.py")
    fast = export(installed=True, preparation=PREPARATION.model_copy(update={"sources": sources}))
    if is_the_same:
        assert fast.patch(stack_of(user, 1)) == ["0"]
        return
    with pytest.raises(ValueError, match=r"users_blocks\.squash has changed"):
        fast.patch(stack_of(user, 1))
    with pytest.warns(match="squash has changed"):
        fast.ModelNew(user.make_config()).eval()(torch.randn(4, 16), 2.0)


def test_an_rnn_is_matched_though_it_lists_its_weights_again():
    source = "import torch\nModel = torch.nn.GRU\nget_init_inputs = lambda: [16, 8]\n"
    task = Task(filename="t.py", source=source + "get_inputs = lambda: [torch.randn(4, 16)]")
    fast = imported(rendered(task=task, preparation=PREPARATION.model_copy(update={"inputs": PREPARATION.inputs[:1]})))
    assert fast.patch(nn.Sequential(nn.GRU(16, 8), nn.GRU(16, 8, batch_first=True))) == ["0"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("* scale *", "* scale +", "its forward differs"),
        ("torch.relu(x)", "torch.tanh(x)", "its act differs"),
        ("class Block(torch.nn.Module)", "class Block(torch.nn.Sequential)", "another Block"),
    ],
)
def test_a_namesake_with_other_code_is_left_alone(monkeypatch, old, new, reason):
    with pytest.raises(ValueError, match=reason):
        export().patch(stack_of(module_of(BLOCK.replace(old, new), monkeypatch)))


def test_a_class_from_a_notebook_whose_imports_were_in_another_cell(user):
    exec(BLOCK.removeprefix("import torch\n"), vars(user))
    assert export().patch(stack_of(user, 1)) == ["0"]


def test_a_class_that_wraps_the_forward_of_its_subclasses(monkeypatch):
    wrapping = """    def __init_subclass__(cls):
        inner = cls.forward
        cls.forward = lambda self, *args, **kwargs: inner(self, *args, **kwargs)

    def forward("""
    original = stack_of(module_of(BLOCK.replace("    def forward(", wrapping), monkeypatch))
    export(installed=True).patch(model := copy.deepcopy(original))
    assert_patched_like(model, original)
    # transformers checkpoints a layer only if its wrapper is the outermost.
    assert model[0].forward.__name__ == "<lambda>"


def test_a_layers_index_must_agree_if_it_is_read(monkeypatch):
    user = module_of(BLOCK.replace("* self._gain", "/ (1 + self.layer_idx)"), monkeypatch)
    assert export(installed=True).patch(stack_of(user)) == ["0"]


@pytest.mark.parametrize("form", [SUBCLASS.replace("True)", "True) * 2"), WRAPPER.replace("block(x", "block(-x")])
def test_a_model_that_does_more_than_pass_on_stands_only_for_itself(user, form):
    with pytest.raises(ValueError, match="is for a Model, and the model has only Block, Identity, Linear, Stack"):
        export(form).patch(stack_of(user))


def test_other_calls_and_hooks_inside_fall_back_or_raise(user):
    fast, model, x, cache = export(), stack_of(user, 1), torch.randn(4, 16), {}
    hook = model[0].linear.register_forward_hook(lambda *_: None)
    fast.patch(model, raise_on_fallback=True)
    with pytest.raises(fast.Unverified, match="hooks on linear"):
        model(x)
    hook.remove()
    for reason, options in {
        "quick": {},
        "quick is not": {"quick": False},
        "no argument more": {"quick": True, "more": 1},
    }.items():
        model(x), model(x)
        with pytest.raises(fast.Unverified, match=reason):
            model[0](x, scale=2.0, **options)
    fast.patch(model)
    with pytest.warns(match="argument cache"):
        model[0](x, scale=2.0, cache=cache, quick=True)
    assert cache[0] is x


def test_a_candidate_that_folds_its_weights_leaves_the_models_alone(user):
    original = stack_of(user)
    code = PACKS.replace("self, width, floor=0.0", "self, config, width=16").replace(
        "self.scratch = x.new", "self.gemm.weight.data.mul_(2)\n            self.scratch = x.new"
    )
    fast = export(code=code.replace("weight.clone()", "weight / 2"), lacks=["weights"])
    fast.patch(model := copy.deepcopy(original), frozen=True)
    assert_patched_like(model, original)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_missing_package_is_named_and_data_files_are_there():
    with pytest.raises(ModuleNotFoundError, match="users_blocks"):
        export(installed=True)
    reads = "import pathlib\nFOUND = (pathlib.Path(__file__).parent / 'conf/a.json').read_text()\n"
    helpers = TASK.helpers | {"conf/a.json": "[1]", "conf/__init__.py": reads.replace("conf/", "")}
    task = Task(filename="t.py", source=f"{TASK.source}import conf\n{reads}", helpers=helpers)
    module = imported(rendered(task=task, preparation=PREPARATION)).EXPORT.reference.task
    assert module.FOUND == module.conf.FOUND == "[1]"
