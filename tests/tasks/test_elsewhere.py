"""Tasks whose model comes from a package, or from files beside them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from trials import task

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.isolation.processes.preloading import preloadable
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.tasks.files import imported_modules, read_task

BLOCK = """
from torch import nn
from maths import curves

def unused(x):
    return x

class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear = nn.Linear(config["width"], 4)

    def forward(self, x):
        return curves.bend(self.linear(x))
"""
TASK = """
import json
from pathlib import Path
import torch
from acme.layers.block import Block as Model

def get_init_inputs():
    return [json.loads((Path(__file__).parent / "configs" / "small.json").read_text())]

def get_inputs():
    return [torch.randn(5, 8)]

if __name__ == "__main__":
    print(open("keys.json"))
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_a_model_from_namespace_packages_with_a_config_file_and_its_source(monkeypatch):
    write({"project/acme/layers/block.py": BLOCK, "project/maths/curves.py": "def bend(x):\n    return x.tanh()\n"})
    write({"here/task.py": TASK, "here/keys.json": "{}", "here/configs/small.json": '\ufeff{"width": 8}'})
    monkeypatch.setenv("PYTHONPATH", str(Path("project").resolve()))
    monkeypatch.syspath_prepend(Path("project").resolve())
    read = read_task(Path("here/task.py"))
    assert read.helpers == {"configs/small.json": '{"width": 8}'}
    with LocalEvaluator("cpu", JudgeSettings(baseline="eager")) as evaluator:
        preparation = evaluator.prepare(read)
    assert preparation.refusal is None
    assert [each.name for each in preparation.sources] == ["acme.layers.block.Block", "maths.curves.bend"]
    assert preparation.sources[0].source == BLOCK[BLOCK.index("class") :]


def test_no_data_is_taken_from_outside_or_from_hidden_files():
    names = ["../outside.json", ".hidden.json", "link.json", str(Path("outside.json").resolve()), "x" * 300 + ".json"]
    write({"outside.json": "{}", "here/.hidden.json": "{}", "here/keys.json": "{}", "here/helper.py": "'keys.json'"})
    write({"here/task.py": f"import helper\nNAMES = {names}"})
    Path("here/link.json").symlink_to("../outside.json")
    assert list(read_task(Path("here/task.py")).helpers) == ["helper.py"]


@pytest.mark.parametrize(
    ("top", "advice"),
    [
        ("from acme_absent.layers import Block", "The package `acme_absent` is missing. Install it"),
        ("open('config.json')", 'Path(__file__).parent / "config.json"'),
        ("from . import blocks", "Import what lies beside it by name"),
    ],
)
def test_what_is_missing_is_named(evaluator, top, advice):
    broken = task("return x", top=top)
    refusal = evaluator.prepare(broken).refusal
    evaluator.release(broken)
    assert advice in refusal


READABLE = [
    "src_layout/src/plain/__init__.py",
    "src_layout/src/plain/tables/sizes.json",
    "src_layout/src/plain/batch.json",
    "src_layout/src/space/inner/block.py",
    "hooked/hooked/__init__.py",
    "hooked/hooked/block.py",
    "flat/__init__.py",
    "flat/layers/block.py",
]
UNREADABLE = [
    "src_layout/.env",
    "src_layout/src/plain/server/.env",
    "src_layout/src/space/notes.txt",
    "src_layout/src/scripts/deploy.py",
    "src_layout/src/space/old_run/run.json",
    "src_layout/src/space/old_run/best.py",
    "hooked/.env",
    "hooked/tools.py",
    "flat/.env",
    "flat/pyproject.toml",
    "flat/data/customers.csv",
]


def test_the_sandbox_reads_editable_packages_and_no_more_of_their_projects():
    """The hook is the one that setuptools writes for `pip install -e`."""
    from setuptools.command.editable_wheel import _finder_template

    write(dict.fromkeys(READABLE + UNREADABLE, ""))
    mapping = {"hooked": str(Path("hooked/hooked").resolve()), "flatly": str(Path("flat").resolve())}
    write(
        {
            "site-packages/__editable___hooked_finder.py": _finder_template("hooked", mapping, {}),
            "site-packages/hooked.pth": "import __editable___hooked_finder; __editable___hooked_finder.install()",
            "site-packages/plain.pth": str(Path("src_layout/src").resolve()),
        }
    )
    program = f"""
import json, pathlib, site
from kernelagent.sandbox.isolation.confinement import layers, policy
site.addsitedir("site-packages")
layers.confine(policy.Policy(packages=["space"]), pathlib.Path("/dev/null"), required=True)
import plain, space.inner.block, hooked.block, flatly.layers.block
def readable(name):
    try:
        return open(name).read() == ""
    except PermissionError:
        return False
print(json.dumps(list(filter(readable, {READABLE + UNREADABLE}))))
"""
    done = subprocess.run([sys.executable, "-Pc", program], capture_output=True, text=True, check=False)
    assert json.loads(done.stdout or "null") == READABLE, done.stderr


def test_a_task_can_have_only_transformers_own_models_preloaded():
    llama = "transformers.models.llama.modeling_llama"
    source = f"import antigravity, transformers.cli.serve, transformers.models.llama.convert\nfrom {llama} import X"
    assert preloadable(imported_modules(Task(filename="t.py", source=source))) == ["transformers.modeling_utils", llama]
    shadowed = Task(filename="t.py", source=source, helpers={"transformers/__init__.py": ""})
    assert preloadable(imported_modules(shadowed)) == []


@pytest.mark.parametrize(("effect", "preloaded"), [("", True), ("threading.Timer(60, print).start()", False)])
def test_an_import_that_would_not_survive_a_fork_is_not_preloaded(effect, preloaded):
    write({"transformers/__init__.py": "", "transformers/modeling_utils.py": f"import threading\n{effect}"})
    program = """
import sys
from kernelagent.sandbox.isolation.processes.preloading import preload
preload(["transformers.modeling_utils", "this"])
print("transformers" in sys.modules, "this" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stdout == f"{preloaded} False\n", done.stderr
