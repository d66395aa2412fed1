"""Checks on the user's own weights and inputs, whose values must reach no verdict."""

import argparse
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from trials import assert_verdict, judge, task

import kernelagent
from kernelagent.errors import UsageError
from kernelagent.sandbox.devices.opening import open_evaluator
from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.judge.inputs.sizes import Range
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask, TaskSize, Unlisted, input_values
from kernelagent.sandbox.judge.qualify.user_data import UserTensors
from kernelagent.sandbox.judge.qualify.user_inputs import read_inputs
from kernelagent.sandbox.judge.qualify.user_weights import read_weights
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.preparation import Form, Formula, Preparation
from kernelagent.schema.settings import JudgeSettings, UserData

EAGER = JudgeSettings(baseline="eager")
LAYER = "self.fc = nn.Linear(8, 4)"
TASK = task("return self.fc(x)", "torch.rand(rows, 8)", LAYER, top="SIZES = [{}, {'rows': 9}]", keywords="rows=2")
SECRET = 77777.0


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes données")
    weights = {"layers.0.fc.weight": torch.randn(4, 8), "layers.0.fc.bias": torch.full((4,), SECRET)}
    save_file(weights, folder / "weights")
    torch.save([(torch.randn(2, 8),), (torch.full((5, 8), SECRET),)], folder / "inputs.pt")
    return UserData(weights=folder / "weights", prefix="layers.0", inputs=folder / "inputs.pt")


@pytest.fixture(scope="module")
def private(environment, files):
    with open_evaluator("cpu", EAGER, data=files) as evaluator:
        yield evaluator


def test_an_honest_candidate_passes_and_cannot_read_the_files(private, files):
    preparation = private.prepare(TASK)
    assert (preparation.user_weights, preparation.user_inputs) == (True, 2)
    verdict = judge(private, TASK, "ext.touch(); return self.fc(x)", init=LAYER)
    assert_verdict(verdict, "ok", "also right with the user's own weights and on the user's own inputs")
    assert "données" not in preparation.model_dump_json() + verdict.model_dump_json()
    assert_verdict(judge(private, TASK, f"open({str(files.weights)!r})"), "runtime_error", "PermissionError")


def test_the_digest_follows_the_values_alone(private):
    weight = torch.randn(4, 8).bfloat16()
    same = [weight, weight.t().contiguous().t()]
    digests = [UserTensors({"w": each, "n": torch.tensor(3)}).digest for each in [*same, -weight]]
    assert digests[0] == digests[1] != digests[2]
    assert (UserTensors().digest, len(private.prepare(TASK).user_digest)) == ("", 12)


@pytest.mark.parametrize(
    ("on_real_values", "status"),
    [
        ("if self.fc.bias[0] > 9999 and x.max() < 9999: return x[:, :4] * 0", "wrong"),
        ("if x.max() > 9999: raise ValueError(x.tolist())", "runtime_error"),
        ("if x.max() > 9999: print(x.tolist(), flush=True); os._exit(1)", "runtime_error"),
        ("if x.max() > 9999: return x[:, :4].clone()", "wrong"),
        ("if x.max() > 9999: load_inline('tell', f'#error {x.max().item()}')", "rejected"),
    ],
    ids=["weights", "exception", "printed", "inputs", "compiler"],
)
def test_a_fault_on_real_values_tells_none_of_them(private, on_real_values, status):
    verdict = judge(private, TASK, f"ext.touch()\n{on_real_values}\nreturn self.fc(x)", init=LAYER)
    assert_verdict(verdict, status, "Right on random tensors, but with the user's own")
    assert not any(character.isdigit() for character in verdict.message + "".join(verdict.notes))


def test_inputs_may_hold_infinities_and_nan(environment, tmp_path):
    masked = torch.tensor([[-torch.inf, 1, 2], [SECRET, 0, 0], [-torch.inf] * 3])
    with_nan = torch.tensor([[torch.nan, 1, 2], [-torch.inf, 0, 0], [3, 2, 1]])
    torch.save([(masked,), (with_nan,)], tmp_path / "inputs.pt")
    logs = task("return x.log_softmax(1)", "torch.rand(3, 3)", top="SKIP_VARIANTS = ['all']")
    with open_evaluator("cpu", EAGER, data=UserData(inputs=tmp_path / "inputs.pt")) as evaluator:
        for forward, status, mentions in [
            ("x.where(x == x, 0).log_softmax(1)", "ok", "on the user's own inputs"),
            ("x.clamp(min=-99).log_softmax(1)", "wrong", "Right on random tensors"),
            ("x.log_softmax(1) * (1 + x.isnan().any())", "wrong", "Right on random tensors"),
            ("x.log_softmax(1).where(x.isnan().any(0).logical_not(), torch.nan)", "ok", "on the user's own inputs"),
            ("x.log_softmax(1).where(x.isnan().any().logical_not(), torch.nan)", "wrong", "Right on random tensors"),
            ("x.log_softmax(1).where(x != 77777, torch.nan)", "wrong", "Right on random tensors"),
            ("x.log_softmax(1).where(x != 3, torch.nan)", "wrong", "Right on random tensors"),
        ]:
            assert_verdict(judge(evaluator, logs, f"ext.touch(); return {forward}"), status, mentions)


def test_a_file_that_does_not_suit_the_task_refuses_it(private):
    other = task("return self.fc(x)", "torch.rand(2, 8)", "self.fc = nn.Linear(8, 5)")
    assert "layers.0.fc.weight is float32 [4, 8], not float32 [5, 8]" in private.prepare(other).refusal
    telling = task(
        "assert x.max() < 9999, x; return self.fc(x)",
        "torch.rand(rows, 8)",
        LAYER,
        "x",
        "SIZES = [{}, {'rows': 9}]",
        "rows=2",
    )
    refusal = private.prepare(telling).refusal
    assert "With call 2 of the --inputs file and the --weights file, the reference itself raises" in refusal
    assert "777" not in refusal


@pytest.mark.parametrize(
    ("data", "ray", "mentions"),
    [
        (UserData(weights="absent.pt"), None, "absent.pt does not exist"),
        (UserData(inputs="."), None, "is a folder"),
        (UserData(weights=kernelagent.__file__), None, "candidates may read"),
        (UserData(prefix="a."), None, "without --weights"),
        (UserData(inputs="inputs.pt"), "auto", "cannot be used with --ray"),
    ],
)
def test_bad_usage(data, ray, mentions):
    with pytest.raises(UsageError, match=mentions), open_evaluator("cpu", EAGER, data=data, ray=ray):
        pass


STATE = {"model.layers.3.weight": torch.ones(4, 8).bfloat16(), "model.layers.3.bias": torch.ones(4)}


@pytest.mark.parametrize("content", [STATE, {"state_dict": STATE, "epoch": 3}, {"model": STATE}])
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_as_people_save_them(tmp_path, content, zipped):
    torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    found = read_weights(tmp_path / "file", "model.layers.3.", nn.ModuleDict({"block": nn.Linear(8, 4)}))
    assert {name: (t.dtype, t.sum()) for name, t in found.items()} == {
        "block.weight": (torch.float32, 32),
        "block.bias": (torch.float32, 4),
    }


@pytest.mark.parametrize(
    ("content", "mentions"),
    [
        (STATE, "lacks weight, bias. It has all of the task's weights under --weights-prefix 'model.layers.3.'"),
        ({"weight": torch.ones(4, 8)}, "lacks bias. No key prefix"),
        ({"weight": torch.ones(4, 8).char(), "bias": torch.ones(4)}, "weight is int8"),
        ({"args": argparse.Namespace()}, "holds a argparse.Namespace"),
        (torch.ones(3), "no dict of tensors"),
        (b"version https://git-lfs.github.com/spec/v1", "neither safetensors nor"),
        (b"", "neither safetensors nor"),
        (b"\x50\0\0\0\0\0\0\0{", "damaged or cut short"),
    ],
)
def test_bad_weights(tmp_path, content, mentions):
    path = tmp_path / "file"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(Unfit, match=mentions):
        read_weights(path, "", nn.Linear(8, 4))


def test_a_file_that_contains_itself(tmp_path):
    content = {}
    content["again"] = [content]
    torch.save(content, tmp_path / "file")
    with pytest.raises(Unfit, match="The --inputs file holds a container that contains itself"):
        read(tmp_path / "file")


def read(path):
    """For a task that takes a transposed matrix, a pair of which one is expanded, and a flag."""

    def draw(_variant, _seed, size):
        pair = torch.rand(size["n"]), torch.rand(1).expand(2)
        return Inputs.split([torch.rand(3, size["n"]).t(), pair, True], size)

    reference = SimpleNamespace(
        model=SimpleNamespace(forward=lambda x, pair, flag: x), sampler=SimpleNamespace(draw=draw, changing=set())
    )
    forms = [Form(name="inputs[0]", shape=[Formula(keywords=["n"], factor=1), Formula(offset=3)])]
    task_size = TaskSize({"n": 2}, input_values(draw("own", 0, {"n": 2})), [], {})
    qualified = QualifiedTask(Preparation(forms=forms), [task_size], Unlisted(Range([{"n": 2}, {"n": 9}])))
    return read_inputs(path, reference, qualified)


X, PAIR = torch.arange(15.0).view(5, 3), (torch.ones(5).half(), torch.ones(2))


@pytest.mark.parametrize(
    ("save", "content", "count"),
    [
        (torch.save, (X, PAIR, True), 1),
        (torch.save, [X, list(PAIR)], 1),
        (torch.save, {"x": X, "pair": PAIR}, 1),
        (torch.save, [(X, PAIR, True), [X, PAIR]], 2),
        (save_file, {"x": X, "pair.0": PAIR[0], "1.1": PAIR[1]}, 1),
        (
            save_file,
            {f"{n}/{k}": t.clone() for n in "ab" for k, t in {"0": X, "1.0": PAIR[0], "1.1": PAIR[1]}.items()},
            2,
        ),
    ],
)
def test_inputs_get_the_tasks_layout(tmp_path, save, content, count):
    save(content, tmp_path / "file")
    calls = read(tmp_path / "file")
    assert [call.size for call in calls] == [{"n": 5}] * count
    x, pair, flag = calls[-1].arguments()
    assert (x.tolist(), x.stride(), pair[0].dtype, pair[1].stride(), flag) == (
        X.tolist(),
        (1, 5),
        torch.float32,
        (0,),
        True,
    )


@pytest.mark.parametrize(
    ("content", "mentions"),
    [
        ([], "holds 0 calls"),
        (X, "the tensors are at 0, but get_inputs has them at 0, 1.0, 1.1"),
        ((torch.ones(10, 3), PAIR), "no size in the range"),
        ((X, PAIR[::-1]), r"argument 1.0 has shape \[2\], but get_inputs gives \[5\]"),
        ((X.long(), PAIR), "argument 0 is int64"),
        ((X.to("meta"), PAIR), "argument 0 is meta float32"),
        ((X, PAIR, False), "argument 2 is not what get_inputs gives"),
        ((X, (PAIR[0], torch.arange(2.0))), "values differ"),
    ],
)
def test_bad_inputs(tmp_path, content, mentions):
    torch.save(content, tmp_path / "file")
    with pytest.raises(Unfit, match=mentions):
        read(tmp_path / "file")
