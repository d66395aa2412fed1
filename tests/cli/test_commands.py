"""The commands that run code, as a user calls them. One optimized run is shared."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import exporting
import pytest
from in_process import Lent, command
from sample_runs import (
    GOOD,
    NO_CODE,
    QUICK,
    SLOW,
    TASK,
    WRONG,
    add_attempt,
    bench,
    fenced,
    files_of,
    header,
    json_lines,
    kernelagent,
    write_replies,
    write_task,
)
from scripted_server import ScriptedServer

from kernelagent.runs.store import create_run

KEY = "sk-0123456789abcdef0123456789"


@pytest.fixture(scope="module")
def optimized(tmp_path_factory, environment):
    home = tmp_path_factory.mktemp("home")
    with ScriptedServer(fenced(WRONG), NO_CODE, fenced(GOOD)) as server:
        variables = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": server.url, "PYTHONPROFILEIMPORTTIME": "1"}
        options = ["--model", "scripted", "--temperature", "0.5", "--attempts", "3", "--json", *QUICK]
        done = kernelagent("optimize", write_task(home), *options, cwd=home, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done, home / json.loads(done.stdout)["run"]


@pytest.fixture
def run(optimized):
    return Path(shutil.copytree(optimized[1], "moved"))


@pytest.fixture(autouse=True)
def lent(evaluator, monkeypatch):
    return Lent(evaluator, monkeypatch)


def statuses(result):
    return [verdict["status"] for verdict in result["attempts"]]


def test_optimize_prints_one_object_and_says_how_it_went(optimized):
    done, folder = optimized
    (result,) = json_lines(done.stdout)
    assert statuses(result) == ["wrong", "no_code", "ok"]
    assert result["best"] == result["attempts"][2]
    assert result["best"]["speedup"]["eager"] > 0 and result["best"]["speedup"]["compile"] is None
    assert (folder / "best.py").read_text() == GOOD
    for expected in ["Budget     3 attempts, no cost limit", "PyTorch was", f"kernelagent export {result['run']} -o"]:
        assert expected in done.stderr
    assert "\x1b" not in done.stderr


def test_the_main_process_never_imports_torch(optimized):
    lines = optimized[0].stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    assert "kernelagent.agent.search.loop" in imported
    assert not imported & {"torch", "triple"}


def test_the_folder_holds_no_secret_and_no_path_of_this_machine(optimized):
    everything = b"".join(files_of(optimized[1]).values()).decode()
    assert [word for word in [KEY, str(optimized[1].parents[2]), sys.prefix, "/tmp/"] if word in everything] == []
    assert json.loads((optimized[1] / "run.json").read_text())["endpoint"]["temperature"] == 0.5


def test_show_gives_what_optimize_gave(optimized, run):
    assert json.loads(command("show", run, "--json").stdout) == json.loads(optimized[0].stdout) | {"run": "moved"}


def test_resume_on_other_hardware_measures_again_and_takes_a_larger_budget(optimized, run):
    file = run / "benches/1.json"
    stored = json.loads(file.read_text())
    file.write_text(json.dumps(stored | {"machine": stored["machine"] | {"name": "Another"}}))
    replies = write_replies(Path("replies"), *["never read"] * 3, fenced(SLOW))
    done = command("resume", run, "--attempts", 9, "--replies", replies, "--json")
    result, before = json.loads(done.stdout), json.loads(optimized[0].stdout)
    assert (done.returncode, statuses(result), result["stop"]) == (0, ["wrong", "no_code", "ok", "ok"], "replies")
    assert result["best"]["candidate"] == "003"
    assert result["best"]["seed"] != before["best"]["seed"]
    assert result["machine"] == before["machine"]
    assert "measured again" in done.stderr


def test_replay_uses_the_recorded_seeds_and_writes_nothing(run):
    before = files_of(run)
    done = command("replay", run, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, statuses(result), result["changed"]) == (0, ["wrong", "no_code", "ok"], [])
    assert [now["seed"] for now in result["attempts"]] == [then["seed"] for then in result["recorded"]]
    assert result["best"]["timing"] != result["recorded"][2]["timing"]
    assert files_of(run) == before


def test_replay_catches_a_record_that_is_not_true(run):
    shutil.copy(run / "attempts/001/reply.json", run / "attempts/003/reply.json")
    done = command("replay", run, "--best", "--new-seeds", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, statuses(result), result["changed"], result["best"]) == (1, ["wrong"], ["003"], None)
    assert result["attempts"][0]["seed"] != result["recorded"][0]["seed"]
    assert "is not the code in its reply" in done.stderr and "The status changed for 003." in done.stderr


def test_export_writes_once_unless_forced():
    with create_run(Path("run"), header(exporting.TASK), exporting.TASK, bench()) as store:
        add_attempt(store, 0.5, code=exporting.CANDIDATE)
    done = command("export", "run", "-o", "fast.py", "--json")
    assert done.returncode == 0, done.stderr
    exported = json.loads(done.stdout)
    assert (exported["attempt"], exported["format"], exported["verdict"]["status"]) == ("001", "module", "ok")
    assert "Warning: " in done.stderr and "class ModelNew" in Path("fast.py").read_text()
    again = command("export", "run", "-o", "fast.py")
    assert (again.returncode, "--force" in again.stderr) == (2, True)


def test_check_prints_a_verdict_per_line_in_the_order_given(lent):
    lent.slots = 3
    candidates = {"slow.py": SLOW, "broken.py": "def (", "wrong.py": WRONG}
    for name, source in candidates.items():
        Path(name).write_text(source)
    done = command("check", write_task(), *candidates, "--baseline", "eager", "--json")
    found = [(verdict["candidate"], verdict["status"]) for verdict in json_lines(done.stdout)]
    assert (done.returncode, found) == (1, [("slow.py", "ok"), ("broken.py", "build_error"), ("wrong.py", "wrong")])
    assert "No NVIDIA GPU was found" in done.stderr


def test_a_task_that_does_not_qualify_costs_no_token_and_leaves_no_folder():
    Path("zeros.py").write_text(TASK.source.replace("3 * x", "torch.zeros_like(x)"))
    with ScriptedServer(NO_CODE) as server:
        done = command("optimize", "zeros.py", "--model", "m", "--base-url", server.url, *QUICK)
    assert (done.returncode, server.requests, Path("runs").exists()) == (2, [], False)
    assert "zeros.py cannot be used" in done.stderr


NOTEBOOK = """
import asyncio, io, sys, threading
import kernelagent

async def cell():
    global verdict, result
    options = {"device": "cpu", "baseline": "eager"}
    verdict = kernelagent.check("triple.py", "good.py", **options)
    result = kernelagent.optimize("triple.py", model="m", base_url=sys.argv[1], attempts=1, **options)

sys.stdout = sys.stderr = captured = io.StringIO()
thread = threading.Thread(target=lambda: asyncio.run(cell()))
thread.start()
thread.join()
sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
assert "Traceback" not in captured.getvalue(), captured.getvalue()
assert isinstance(verdict, kernelagent.Verdict) and isinstance(result, kernelagent.Result)
assert "torch" not in sys.modules
print(verdict.model_dump_json(), result.model_dump_json(), sep="\\n")
"""


def test_the_python_api_works_as_in_a_notebook():
    write_task()
    Path("good.py").write_text(GOOD)
    with ScriptedServer(NO_CODE) as server:
        done = subprocess.run([sys.executable, "-c", NOTEBOOK, server.url], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    verdict, result = json_lines(done.stdout)
    assert (verdict["status"], statuses(result), result["best"]) == ("ok", ["no_code"], None)
    assert result == json.loads(command("show", "latest", "--json").stdout)
