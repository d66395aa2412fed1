"""Problems in SOL-ExecBench's and flashinfer-bench's formats."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from in_process import Lent, call
from safetensors.torch import save_file
from sample_runs import GOOD, QUICK

from kernelagent.errors import TaskError
from kernelagent.tasks.discovery import find_tasks
from kernelagent.tasks.files import read_task

AXES = {
    "rows": {"type": "var"},
    "half": {"type": "const", "value": 32},
    "width": {"type": "expr", "expression": "2 * half"},
}
X = {"shape": ["rows", "width"], "dtype": "float32"}
DEFINITION = {"name": "a/triple-1.0", "axes": AXES, "inputs": {"x": X}, "reference": "def run(x):\n    return 3 * x"}
RECORDED = {"type": "safetensors", "path": "./blob.safetensors", "tensor_key": "key"}


def workload(rows, **inputs):
    return {"uuid": "id", "axes": {"rows": rows}, "inputs": {"x": {"type": "random"}} | inputs}


def write(workloads, files=("p/definition.json", "p/workload.jsonl"), **changes):
    texts = [json.dumps(DEFINITION | changes), "\n".join(map(json.dumps, workloads))]
    for file, text in zip(map(Path, files), texts, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return Path(files[0])


def loaded(path):
    task = read_task(path)
    for name, text in {task.filename: task.source, **task.helpers}.items():
        Path(name).write_text(text)
    return runpy.run_path(task.filename)


def test_a_candidate_is_checked_against_a_problems_folder(evaluator, monkeypatch):
    Lent(evaluator, monkeypatch)
    write([workload(64)])
    Path("good.py").write_text(GOOD)
    status, output, _ = call("check", "p", "good.py", *QUICK, "--json")
    assert (status, json.loads(output)["status"]) == (0, "ok")


def test_free_axes_become_sizes_with_both_ends_kept():
    task = loaded(write([workload(rows) for rows in [*range(40, 0, -1), 40]]))
    assert (len(task["SIZES"]), task["SIZES"][0], task["SIZES"][-1]) == (16, {"rows": 1}, {"rows": 40})
    (x,) = task["get_inputs"](rows=7)
    assert x.shape == (7, 64)
    assert torch.equal(task["Model"]()(x), 3 * x)


def test_scalars_and_recorded_integers_stay_with_their_workload():
    save_file({"key": torch.tensor([3, 1], dtype=torch.int32), "other": torch.tensor([0, 2, 2])}, "blob.safetensors")
    inputs = {"x": X, "scale": {"shape": None, "dtype": "float32"}, "index": {"shape": ["rows"], "dtype": "int32"}}
    workloads = [
        workload(3, scale={"type": "scalar", "value": -torch.inf}, index=RECORDED | {"tensor_key": "other"}),
        workload(2, scale={"type": "scalar", "value": 0.5}, index=RECORDED, x=RECORDED | {"path": "not needed"}),
    ]
    workloads[0]["inputs"]["x"] = workloads[1]["inputs"]["x"]
    task = loaded(write(workloads, inputs=inputs))
    drawn = [task["get_inputs"](**size) for size in task["SIZES"]]
    assert [(len(x), scale, index.tolist()) for x, scale, index in drawn] == [
        (2, 0.5, [3, 1]),
        (3, -torch.inf, [0, 2, 2]),
    ]
    assert drawn[0][2].dtype == torch.int32


def test_a_problems_own_function_may_be_called_get_inputs():
    own = "import torch\ndef get_inputs(axes, device):\n    return {'x': torch.ones(axes['rows'], axes['width'])}\n"
    workloads = [workload(rows, x={"type": "custom"}) for rows in (2, 5)]
    task = loaded(write(workloads, reference=own + DEFINITION["reference"], custom_inputs_entrypoint="get_inputs"))
    assert torch.equal(task["get_inputs"](**task["SIZES"][1])[0], torch.ones(5, 64))


def test_what_a_name_promises_holds_in_its_draw():
    names = ["running_var", "probs", "up_proj", "causal_mask"]
    task = loaded(write([workload(64)], inputs=dict.fromkeys(names, X | {"shape": ["width", "width"]})))
    variance, probs, weight, mask = task["get_inputs"]()
    assert (variance.min() > 0, weight.std() < 0.2, mask[0, 1] < -1e30, mask[1, 0]) == (True, True, True, 0)
    assert torch.allclose(probs.sum(-1), torch.ones(64))


def test_a_batch_finds_both_layouts_and_no_other_json():
    write([workload(2)], ("set/p/definition.json", "set/p/workload.jsonl"))
    write([{"workload": workload(2)}], ("set/definitions/gemm/q.json", "set/workloads/gemm/q.jsonl"))
    write([{}], ("set/definitions/gemm/r.json", "set/workloads/gemm/r.jsonl"))
    Path("set/p/solution.json").write_text("{}")
    found = {each.name: each for each in find_tasks([Path("set")])}
    assert list(found) == ["set/definitions/gemm/q", "set/definitions/gemm/r", "set/p"]
    assert found["set/p"].task == found["set/definitions/gemm/q"].task is not None
    assert found["set/definitions/gemm/r"].error.startswith("r.jsonl, line 1")


@pytest.mark.parametrize(
    ("workloads", "changes", "cause"),
    [
        ([], {}, "lists no workload"),
        ([workload(2), {"axes": {}}], {}, "line 2: it gives no value for the axis rows"),
        ([workload(2)], {"reference": None}, "is no definition: reference"),
        ([workload(2)], {"reference": "def run(:"}, "is not Python"),
        ([workload(2)], {"inputs": {"lambda": X}}, "Python variable"),
        ([workload(2, x={"type": "custom"})], {}, "names no custom_inputs_entrypoint"),
        ([workload(2), workload(3, x={"type": "scalar", "value": 1})], {}, "in two ways"),
        ([workload(2, x=RECORDED)], {"inputs": {"x": X | {"dtype": "int32"}}}, "Download it"),
        ([workload(2, x=RECORDED | {"path": "workload.jsonl"})], {"inputs": {"x": X | {"dtype": "int32"}}}, "git lfs"),
        ([workload(2, x=RECORDED | {"path": "../a"})], {}, "points outside"),
    ],
)
def test_a_broken_problem_names_its_cause(workloads, changes, cause):
    with pytest.raises(TaskError, match=cause):
        read_task(write(workloads, **changes))
