"""The bundled tasks and the demo's replies."""

import ast
import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelagent import prompts
from kernelagent.agent.demo import TASK, leave_tasks
from kernelagent.cli.commands import app
from kernelagent.prompts.reply import read_reply
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.request import BuildRequest, Built
from kernelagent.sandbox.toolchain import find_toolchain
from kernelagent.schema.settings import cache_folder
from kernelagent.schema.task import Task
from kernelagent.tasks import bundled
from kernelagent.tasks.files import read_task

TEMPLATES = Path(prompts.__file__).parent / "templates"


def shrunk(path):
    """With a batch of 2, to be quick."""
    source, found = re.subn(r"^((?:rows|tokens|batch), .* = )\d+", r"\g<1>2", read_task(path).source, flags=re.M)
    assert found == 1
    return source


@pytest.mark.parametrize("path", bundled.task_files(), ids=lambda path: path.stem)
def test_a_bundled_task_qualifies(path, evaluator):
    task = Task(filename=path.name, source=shrunk(path))
    preparation = evaluator.prepare(task)
    evaluator.release(task)
    assert preparation.refusal is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_demo_fails_repairs_and_ends_with_a_winner(device, monkeypatch):
    shipped = bundled.DEMO_TASK
    if device == "cpu":
        Path(shipped.name).write_text(shrunk(shipped))
        monkeypatch.setattr(bundled, "DEMO_TASK", Path(shipped.name))
    done = CliRunner().invoke(app, ["demo", "--device", device, "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    assert [verdict["status"] for verdict in json.loads(done.stdout)["attempts"]] == ["wrong", "ok", "ok"]
    assert "model-written" in done.stderr
    assert done.stderr.endswith(f"kernelagent optimize {TASK} --model MODEL\n")
    assert TASK.read_text() == shipped.read_text()


def test_the_demo_never_overwrites_an_edited_task():
    leave_tasks()
    TASK.write_text("my edit")
    leave_tasks()
    assert TASK.read_text() == "my edit"
    assert len(list(TASK.parent.iterdir())) == 11


def build_request(code):
    """What the candidate asks of `load_inline`, without importing torch."""
    names = {"load_inline": BuildRequest.from_call}
    assignments = [node for node in ast.parse(code).body if isinstance(node, ast.Assign)]
    exec(compile(ast.Module(assignments, []), "candidate", "exec"), names)
    return names["extension"]


CUDA = {path.stem: read_reply(path.read_text()).code for path in sorted((bundled.DEMO_REPLIES / "cuda").iterdir())}
CUDA["example"] = (TEMPLATES / "examples/cuda.py.txt").read_text()


@pytest.mark.parametrize("name", CUDA)
def test_our_cuda_compiles_for_an_old_gpu(name, warm):
    if not find_toolchain().nvcc:
        pytest.skip("needs nvcc")
    built = Builder(warm, "7.5", cache_folder()).build(build_request(CUDA[name]))
    assert isinstance(built, Built), built.message
