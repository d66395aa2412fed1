"""`capture`, on modules as people write them."""

import dataclasses
import enum
import linecache
import runpy
import subprocess
import sys
import textwrap
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
from torch import nn

import kernelagent
from kernelagent import KernelAgentError
from kernelagent.models.capturing.constructor_calls import remembering
from kernelagent.models.capturing.guesses import is_setting
from kernelagent.tasks.files import read_task

CELLS = [
    """
    import math
    from dataclasses import dataclass
    import torch
    import torch.nn.functional as F
    from torch import nn
    GAIN = 1.5
    x = torch.ones(3)  # A notebook's leftover, with the name of an argument.

    @dataclass
    class Config:
        width: int = 8
        bias: bool = True
    """,
    """
    def squash(x):
        return F.gelu(x) * GAIN / math.sqrt(2)

    class Mlp(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up = nn.Linear(config.width, 4 * config.width, bias=config.bias)

        def forward(self, x):
            return squash(self.up(x))

    class Model(nn.Module):
        def __init__(self, config):
            super(Model, self).__init__()
            self.config, self.mlp = config, Mlp(config)

        def forward(self, x):
            return self.mlp(x)

    class Block(nn.Module):
        def __init__(self, dim, heads, depth, mlp_ratio=4.0, act_layer=nn.GELU, drop=0.0):
            super().__init__()
            self.head_width = dim // heads
            self.scale = nn.Parameter(torch.empty(heads, 1))
            self.ups = nn.ModuleList(nn.Linear(dim, int(dim * mlp_ratio)) for _ in range(depth))
            self.act, self.drop = act_layer(), nn.Dropout(drop)

        def forward(self, x):
            x = (x.unflatten(-1, (-1, self.head_width)) * self.scale).flatten(-2)
            return sum(self.drop(self.act(up(x))) for up in self.ups)

    class Waves(nn.Module):
        def __init__(self, base=10.0):
            super().__init__()
            self.register_buffer("rates", base ** -torch.arange(4.0), persistent=False)

        def forward(self, x):
            return (x * self.rates).sin()

    class Cached(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.length, self.table = 0, None

        def grow(self, length):
            self.length, self.table = length, torch.arange(length).cos()

        def forward(self, x):
            if len(x) > self.length:
                self.grow(len(x))
            return x * self.table[: len(x)]

    class Anything(nn.Module):
        def forward(self, x, extra=None, *, flag=False, **more):
            return x.float() * 2
    """,
]


@pytest.fixture
def notebook(monkeypatch):
    """As IPython runs cells: in a `__main__` that has no file, with their text in `linecache`."""
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    for number, cell in enumerate(map(textwrap.dedent, CELLS)):
        name = f"<ipython-input-{number}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
        exec(compile(cell, name, "exec"), vars(main))
    return main


def captured(module, examples, path="", **options):
    return runpy.run_path(str(kernelagent.capture(module, path, examples, "task.py", force=True, **options)))


def assert_rebuilds(task, module, *inputs):
    built = task["Model"](*task["get_init_inputs"]()).eval()
    built.load_state_dict(module.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(built(*inputs), module.eval()(*inputs))
        built(*task["get_inputs"]())


TORCHS_OWN = {
    "conv": lambda: (nn.Conv2d(4, 6, (3, 1), stride=2, padding=1, groups=2, bias=False), torch.randn(2, 4, 9, 9)),
    "norm": lambda: (nn.LayerNorm(8, eps=1e-3, bias=False).half(), torch.randn(3, 8).half()),
    "batch norm": lambda: (nn.BatchNorm1d(8, momentum=0.3).bfloat16(), torch.randn(3, 8).bfloat16()),
    "lstm": lambda: (nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), torch.randn(3, 5, 8)),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 24, 0.2, "gelu", norm_first=True), torch.randn(3, 5, 8)),
    "embedding": lambda: (nn.Embedding(50, 8, padding_idx=3), torch.randint(50, (3, 5))),
    "sequential": lambda: (
        nn.Sequential(nn.Linear(8, 6), nn.Sequential(OrderedDict(act=nn.GELU("tanh"), out=nn.Linear(6, 2)))),
        torch.randn(3, 8),
    ),
}


@pytest.mark.parametrize("name", TORCHS_OWN)
def test_torchs_own_modules(name):
    module, x = TORCHS_OWN[name]()
    assert_rebuilds(captured(module, x), module, x)


@pytest.mark.parametrize("path", ["mlp", ""])
def test_classes_of_a_notebook_are_copied_in_with_a_config_that_only_the_parent_keeps(notebook, evaluator, path):
    model, x = notebook.Model(notebook.Config(12, bias=False)), torch.randn(5, 12)
    assert_rebuilds(captured(model, [x, torch.randn(9, 12)], path), model.get_submodule(path), x)
    task = read_task(Path("task.py"))
    preparation = evaluator.prepare(task)
    evaluator.release(task)
    assert (preparation.refusal, preparation.sources) == (None, [])


def test_arguments_that_are_kept_nowhere_are_worked_out_and_empty_weights_are_filled(notebook):
    block, x = notebook.Block(12, 3, 2, mlp_ratio=2.5, act_layer=nn.SiLU, drop=0.25), torch.randn(5, 12)
    nn.init.normal_(block.scale)
    task = captured(block, x)
    assert task["get_init_inputs"]() == [12, 3, 2, 2.5, nn.SiLU, 0.25]
    assert "torch.nn.init.normal_(self.scale" in Path("task.py").read_text()
    assert_rebuilds(task, block, x)


def test_a_module_that_comes_out_different_is_refused_until_its_arguments_are_given(notebook):
    waves, x = notebook.Waves(base=500.0), torch.randn(5, 4)
    with pytest.raises(KernelAgentError, match=r"its output differs.*`init`"):
        captured(waves, x)
    assert not list(Path().iterdir())
    assert_rebuilds(captured(waves, x, init={"base": 500.0}), waves, x)
    changed = notebook.Mlp(notebook.Config())
    changed.up = nn.Identity()
    with pytest.raises(KernelAgentError, match=r'init=\{"config": \.\.\.\}'):
        captured(changed, torch.randn(5, 8))


def test_arguments_that_leave_no_trace_are_known_if_the_module_was_seen_being_made(notebook):
    with remembering(is_setting):
        waves, mlp = notebook.Waves(base=500.0), notebook.Mlp(notebook.Config(width=6))
        cached = notebook.Cached({"token": "not needed"})
    for module, x in ((waves, torch.randn(5, 4)), (mlp, torch.randn(5, 6)), (cached, torch.randn(5))):
        assert_rebuilds(captured(module, x), module, x)
    assert "not needed" not in Path("task.py").read_text()


def test_sizes_layouts_and_scales_carry_over_to_a_size_that_was_not_seen(notebook):
    def example(batch, seq):
        mask = torch.ones(seq, seq, dtype=torch.bool).tril().expand(batch, 1, seq, seq)
        return {
            "x": (torch.randn(batch, seq, 48) * 20)[..., :16],
            "extra": (torch.rand(batch, 6, seq).transpose(1, 2), None, [torch.randn(batch * seq, 3).half()]),
            "flag": True,
            "mask": mask,
            "added": torch.zeros(batch, 2 * seq).masked_fill(torch.rand(batch, 2 * seq) < 0.5, -torch.inf),
            "positions": torch.arange(seq, dtype=torch.int32)[None],
            "length": seq,
        }

    task = captured(notebook.Anything(), [example(1, 40), example(4, 160), example(2, 24), example(1, 40)])
    assert task["SIZES"] == [{"batch": 1, "seq": 40}, {"batch": 2, "seq": 24}, {"batch": 4, "seq": 160}]

    def outline(value):
        if isinstance(value, tuple | list):
            return [outline(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        return value.dtype, [
            (size, stride * (size > 1)) for size, stride in zip(value.shape, value.stride(), strict=True)
        ]

    drawn = task["get_inputs"](batch=3, seq=77)
    assert outline(drawn) == outline(list(example(3, 77).values()))
    x, extra, _, mask, added, positions, _ = drawn
    assert 17 < x.std() < 23 and extra[0].min() >= 0 and 38 < positions.max() < 77
    assert torch.equal(mask, example(3, 77)["mask"])
    assert set(added.unique().tolist()) == {0, -torch.inf}


def test_a_tensor_that_every_call_passes_twice_is_drawn_once():
    attention, (x, y), longer = nn.MultiheadAttention(8, 2), torch.randn(2, 3, 2, 8), torch.randn(5, 2, 8)
    query, key, value = captured(attention, [(x, x, x), (longer, longer, longer)])["get_inputs"]()
    assert query is key is value
    query, key, value = captured(attention, [(x, x, x), (x, y, y)])["get_inputs"]()
    assert query is not key and key is value


def test_a_filled_cache_is_no_obstacle_and_a_parents_data_is_not_taken_for_a_config(notebook):
    model = nn.Sequential(notebook.Cached({}))
    model.history = {"prompt": "private"}
    assert_rebuilds(captured(model, [torch.randn(9), torch.randn(5)], "0"), model[0], torch.randn(7))
    assert "private" not in Path("task.py").read_text()


class Side(enum.Enum):
    LEFT = 1


class Pair(NamedTuple):
    tensor: torch.Tensor
    side: Side


@dataclasses.dataclass
class Batch:
    pair: Pair


def test_saved_inputs_hold_none_of_the_users_classes(notebook):
    captured(notebook.Anything(), (X, Batch(Pair(X, Side.LEFT))), save_inputs="x.pt")
    torch.testing.assert_close(torch.load("x.pt", weights_only=True), [(X, {"pair": {0: X}})])


def test_autocast_is_part_of_the_task():
    with torch.autocast("cpu"):
        task = runpy.run_path(str(kernelagent.capture(nn.Linear(4, 4), "", X)))
    assert task["AUTOCAST"] == torch.bfloat16 and "NO_GRADIENT" not in task


def test_a_task_that_could_never_work_is_not_written():
    with pytest.raises(KernelAgentError, match="would hide the package torch"):
        kernelagent.capture(nn.Linear(4, 4), "", X, "torch.py")


def test_many_sizes_are_thinned_out_and_keep_their_ends():
    task = captured(nn.Linear(4, 4), [torch.randn(2, seq, 4) for seq in range(5, 60)])
    lengths = [size["seq"] for size in task["SIZES"]]
    assert (len(lengths), lengths[0], lengths[-1]) == (8, 5, 59)


class KeyValueCache:
    pass


X = torch.randn(2, 4)
REFUSED = {
    "extra is a KeyValueCache.*plain tensors": {"x": X, "extra": KeyValueCache()},
    "x is a sparse": X.to_sparse(),
    "does not fit Anything.forward.*A list holds several": {"y": X},
    "example_inputs is empty": [],
}


@pytest.mark.parametrize("message", REFUSED)
def test_calls_that_no_task_can_make_are_explained(notebook, message):
    with pytest.raises(KernelAgentError, match=message):
        captured(notebook.Anything(), REFUSED[message])


def test_a_wrong_path_is_explained():
    model = nn.Sequential(OrderedDict(body=nn.Sequential(OrderedDict(mlp=nn.Linear(4, 4)))))
    with pytest.raises(KernelAgentError, match=r"Did you mean 'body\.mlp'"):
        captured(model, X, "mlp")
    model.body.mlp.spare = nn.ReLU()
    with pytest.raises(KernelAgentError, match="never call it"):
        captured(model, X, "body.mlp.spare")


def test_the_model_and_existing_files_are_left_alone_and_data_is_saved_apart():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4)), torch.randn(6, 4)
    state, chance = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    files = {"save_inputs": "data/inputs.pt", "save_weights": "data/weights.safetensors"}
    task = kernelagent.capture(model, "", x.clone(), **files)
    assert task == Path("sequential_task.py")
    assert model[1].training and not model._forward_pre_hooks and torch.equal(chance, torch.get_rng_state())
    torch.testing.assert_close(dict(model.state_dict()), state)
    torch.testing.assert_close(safetensors.torch.load_file(files["save_weights"]), state)
    torch.testing.assert_close(torch.load(files["save_inputs"], weights_only=True), [(x,)])
    task.write_text("my edit")
    with pytest.raises(KernelAgentError, match="force=True"):
        kernelagent.capture(model, "", x)
    assert task.read_text() == "my edit"


def test_a_class_is_imported_only_where_the_sandbox_will_find_it(monkeypatch):
    Path("my_blocks.py").write_text(textwrap.dedent(CELLS[0]) + textwrap.dedent(CELLS[1]))
    monkeypatch.syspath_prepend(Path.cwd())
    import my_blocks

    monkeypatch.setitem(sys.modules, "my_blocks", sys.modules.pop("my_blocks"))
    model, x = my_blocks.Model(my_blocks.Config()), torch.randn(3, 8)
    assert list(read_task(kernelagent.capture(model, "", x)).helpers) == ["my_blocks.py"]
    elsewhere = kernelagent.capture(model, "mlp", x, "tasks/mlp.py").read_text()
    assert "my_blocks" not in elsewhere and "def squash" in elsewhere
    with pytest.raises(KernelAgentError, match="holds its source"):
        kernelagent.capture(model, "mlp", x, "my_blocks.py", force=True)


def test_importing_kernelagent_imports_no_torch():
    program = "import sys, kernelagent; kernelagent.optimize; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_each_kind_of_call_gets_a_task(notebook):
    images = torch.randn(2, 3, 4, 5)
    calls = [(X, X), (X, X), (X, None), images, images.to(memory_format=torch.channels_last)]
    kernelagent.capture(notebook.Anything(), "", calls, "task.py")
    drawn = [runpy.run_path(f"task{end}.py")["get_inputs"]() for end in ("", "_2", "_3", "_4")]
    assert [len(each) for each in drawn] == [2, 2, 1, 1] and drawn[0][1] is not None and drawn[1][1] is None
    assert [each[0].is_contiguous() for each in drawn[2:]] == [True, False]


def test_a_plain_function(notebook):
    task = runpy.run_path(str(kernelagent.capture(notebook.squash, "", X)))
    torch.testing.assert_close(task["Model"]()(X), notebook.squash(X))


class Residual(nn.Module):
    def __init__(self, inplanes, planes, downsample=None):
        super().__init__()
        self.conv, self.downsample = nn.Conv2d(inplanes, planes, 3, padding=1), downsample

    def forward(self, x):
        return self.conv(x) + (self.downsample(x) if self.downsample else x)


class ResNet(nn.Module):
    def __init__(self, block, layers, num_classes=1000):
        super().__init__()
        for number, depth in enumerate(layers):
            first = block(4 << number, 8 << number, nn.Conv2d(4 << number, 8 << number, 1))
            rest = [block(8 << number, 8 << number) for _ in range(1, depth)]
            self.add_module(f"layer{number}", nn.Sequential(first, *rest))
        self.fc = nn.Linear(32, num_classes)

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.layer0(x))).mean((2, 3)))


def test_a_whole_resnet():
    model, x = ResNet(Residual, [2, 3, 1], num_classes=7), torch.randn(2, 4, 5, 5)
    assert_rebuilds(captured(model, x), model, x)


class Rows(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer("keys", torch.zeros(rows, 4), persistent=False)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, position):
        self.own.keys[position] = self.linear(x)
        return self.own.keys.sum(0)


def test_a_cache_in_buffers_that_were_put_in_afterwards(evaluator):
    model = Remembers()
    model.own = Rows(9)
    file = kernelagent.capture(model, "", lambda model: [model(X[:1], torch.tensor([row])) for row in range(9)])
    assert evaluator.prepare(read_task(file)).written == ["own.keys"]
    evaluator.release(read_task(file))
