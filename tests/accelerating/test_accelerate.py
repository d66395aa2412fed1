"""From a workload to an export, with the real processes, judge and compiler."""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch
from exporting import CANDIDATE, imported
from in_process import call

import kernelagent

# The sleep stands for work that a kernel saves.
WORKLOAD = """import os
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn


class Slow(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        time.sleep(0.005)
        return torch.relu(self.linear(x))


class Rough(Slow):
    pass


def get_model():
    model = nn.Sequential(Slow(16), Slow(16), Rough(16), Rough(16))
    model.load_state_dict(load_file("private.safetensors"))
    assert os.environ["WORKLOAD_ROWS"] == "4"
    return model.bfloat16().eval()


def run(model):
    if "kernelagent_export" in __import__("sys").modules:  # A kernel is in this process.
        assert "MY_API_KEY" not in os.environ and not reads(".env")
        assert not reads("unused.txt")
    os.environ.get("MY_API_KEY"), reads(".env")
    return model(model(torch.randn(4, 16, dtype=torch.bfloat16)) + 1)


def reads(name):
    try:
        return Path(name).read_text()
    except PermissionError:
        return False
"""
KERNEL = (
    CANDIDATE.partition("class ModelNew")[0]
    + """
class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width).bfloat16()

    def forward(self, x):
        y = x.float() @ self.linear.weight.float().t() + self.linear.bias.float()
        extension.finish(y.data_ptr(), y.numel(), {scale})
        return y.bfloat16()
"""
)


@pytest.fixture
def workload(monkeypatch):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.ModuleDict({"linear": torch.nn.Linear(16, 16)}) for _ in range(4)))
    save_file(layers.state_dict(), "private.safetensors")
    for name, text in {"work.py": WORKLOAD, ".env": "MY_API_KEY=secret", "unused.txt": "private"}.items():
        Path(name).write_text(text)
    monkeypatch.setenv("WORKLOAD_ROWS", "4")
    monkeypatch.setenv("MY_API_KEY", "secret")


def test_the_accurate_kernel_is_kept_and_the_run_goes_on_elsewhere(workload, tmp_path):
    terms = ["--offline", "--attempts", 6, "--variants", 0, "--baseline", "eager", "--run-dir", "run", "--json"]
    status, printed, errors = call("accelerate", "work.py", "-o", "fast.py", *terms)
    assert status == 3, errors
    waiting = json.loads(printed)
    blocks = {block["task"]: (block["instances"], block["calls"]) for block in waiting["blocks"]}
    assert blocks == {"slow.py": (2, 4), "rough.py": (2, 4)}
    assert (waiting["baseline"]["name"], waiting["speedup"]) == ("eager", None)

    Path("run/replies").mkdir(exist_ok=True)
    for request in Path("run/requests").iterdir():
        # An error of 1% is within bfloat16's bounds for one block, and too much for the model.
        code = KERNEL.replace("{scale}", "1.0" if request.name.startswith("slow") else "1.01")
        Path("run/replies", request.stem + ".md").write_text(f"```python\n{code}```\n")
    cache = Path(os.environ["KERNELAGENT_CACHE"])
    (cache / "workloads" / f"{json.loads(Path('run/workload.json').read_text())['id']}.json").unlink()
    status, _, errors = call("resume", "run", "--replies", "run/replies", "--attempts", 2)
    assert status == 2 and "Pass --workload work.py" in errors
    status, printed, errors = call("resume", "run", "--workload", "work.py", "-o", "fast.py", "--json")
    assert status == 0, errors + printed
    result = json.loads(printed)
    slow, rough = sorted(result["blocks"], key=lambda block: block["task"], reverse=True)
    assert slow["kept"] and not rough["kept"] and rough["best"]["status"] == "ok"
    assert "the patched model's error" in rough["reason"]
    assert result["served"] == 1 and result["difference"]["truth"] == "float32"
    assert result["speedup"] == result["interval"]["speedup"] and result["time_ms"] == result["patched"]["time_ms"]

    assert json.loads(call("show", "run", "--json")[1]) == result | {"export": "run/fast.py"}
    assert call("report", "run")[0] == 0 and "After: " in Path("run/report.html").read_text()
    stored = "".join(path.read_text() for path in Path("run").rglob("*") if path.is_file())
    assert "private" not in stored.replace("private package", "") and str(tmp_path) not in stored

    user = runpy.run_path("work.py")
    model, fast = user["get_model"](), imported(Path("fast.py").read_text())
    assert fast.patch(model, raise_on_fallback=True) == ["0", "1"]
    with torch.no_grad():
        user["run"](model)
    assert [each["served"] for each in fast.stats(model).values()] == [2, 2]


BROKEN = {
    "line 2: .*\nZeroDivisionError": "def get_model():\n    return 1 / 0\nrun = print",
    "returns nothing to compare": "import torch\nget_model = torch.nn.ReLU\ndef run(model):\n    model(torch.ones(1))",
    "Dropout is in train mode": "import torch\nget_model = torch.nn.Dropout\nrun = lambda model: model(torch.ones(1))",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_workload_that_cannot_be_used_is_explained(message):
    Path("work.py").write_text(BROKEN[message])
    with pytest.raises(kernelagent.KernelAgentError, match=message):
        kernelagent.accelerate("work.py", dry_run=True)
    assert not Path("runs").exists()


def test_an_export_that_could_not_be_written_is_refused_before_any_work():
    Path("fast.py").write_text("mine")
    for output, message in {"fast.py": "exists", "my-fast.py": "could not import"}.items():
        with pytest.raises(kernelagent.KernelAgentError, match=message):
            kernelagent.accelerate("absent.py", output, offline=True)
