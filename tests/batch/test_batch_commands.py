"""The commands on one real batch, which is interrupted and resumed on the way."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import exporting
import pytest
from in_process import Lent, call, command
from sample_runs import (
    GOOD,
    KERNELAGENT,
    QUICK,
    TASK,
    WRONG,
    Watched,
    add_attempt,
    bench,
    fenced,
    files_of,
    header,
    json_lines,
    verdict,
    write_replies,
)
from scripted_server import ScriptedServer, error, hang

from kernelagent.errors import MachineError
from kernelagent.runs.store import create_run

TASKS = {
    "kb/level1/2_triple.py": TASK.source,
    "kb/level1/10_double.py": TASK.source.replace("3 * x", "2 * x"),
    "kb/level1/11_zeros.py": TASK.source.replace("3 * x", "torch.zeros_like(x)"),
    "kb/level2/1_broken.py": "class Model(:",
    "kb/level2/2_triple.py": TASK.source,
}
STATES = ["correct", "none_correct", "refused", "refused", "correct"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, evaluator):
    home = tmp_path_factory.mktemp("home")
    for name, source in TASKS.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(source)
    with ScriptedServer(hang(), error(429, "slow down"), error(500, "oops"), fenced(GOOD)) as server:
        options = ["--model", "scripted", "--base-url", server.url, "--json"]
        arguments = [*KERNELAGENT, "batch", "kb", "--attempts", "1", *options, *QUICK]
        with subprocess.Popen(arguments, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as first:
            try:
                server.wait_for_requests(1, timeout=600)
            finally:
                first.send_signal(signal.SIGTERM)
            output, errors = first.communicate()
        assert (first.returncode, json.loads(output)["stop"], "Traceback" in errors) == (130, None, False), errors
        (home / "kb").rename(home / "renamed")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(home)
            Lent(evaluator, patch)
            done = command("resume", "latest", *options)
    assert done.returncode == 0, done.stderr
    return done, home


@pytest.fixture
def batch(finished):
    done, home = finished
    return Path(shutil.copytree(home / json.loads(done.stdout)["run"], "runs/moved"))


@pytest.fixture(autouse=True)
def lent(evaluator, monkeypatch):
    return Lent(evaluator, monkeypatch)


def test_every_task_is_reported_and_the_broken_stop_nothing(finished):
    (result,) = json_lines(finished[0].stdout)
    assert [(task["task"], task["state"]) for task in result["tasks"]] == list(zip(TASKS, STATES, strict=True))
    assert [bool(task["best"]) for task in result["tasks"]] == [state == "correct" for state in STATES]
    assert [bool(task["error"]) for task in result["tasks"]] == [state == "refused" for state in STATES]
    assert (result["stop"], result["summary"]["overall"]["share_correct"]) == ("done", 0.4)
    assert [text for text in ["fast_1", "2 (40%)", "leave those out", "line 1"] if text not in finished[0].stderr] == []


def test_a_moved_batch_is_shown_listed_and_reported(finished, batch):
    assert str(finished[1]) not in b"".join(files_of(batch).values()).decode()
    assert [task["state"] for task in json.loads(call("show", "latest", "--json")[1])["tasks"]] == STATES
    assert "Speed-up over eager" in call("show", "mov")[1]
    assert json.loads(call("show", batch, "10_double", "--json")[1])["attempts"][0]["status"] == "wrong"
    assert "a batch of 5 tasks: 2 correct" in call("runs")[1]
    assert json.loads(call("runs", "--json")[1])["run"] == "runs/moved"
    assert call("report", batch)[0] == call("report", batch, "-o", "table.csv")[0] == 0
    assert "extension.scale" in (batch / "report.html").read_text()
    assert Path("table.csv").read_text() == (batch / "summary.csv").read_text()


def test_replay_catches_a_record_that_is_not_true_and_writes_nothing(batch):
    (batch / "tasks/005-2_triple/attempts/001/reply.json").write_text(json.dumps({"text": "No."}))
    before = files_of(batch)
    status, output, _ = call("replay", batch, "--best", "--json")
    result = json.loads(output)
    assert (status, result["changed"]) == (1, {"kb/level2/2_triple.py": ["001"]})
    assert (result["tasks"][0]["state"], result["summary"]["overall"]["correct"]) == ("correct", 1)
    assert files_of(batch) == before


def test_resume_takes_each_tasks_own_replies(batch):
    Path("replies/level1").mkdir(parents=True)
    write_replies(Path("replies/level1/10_double"), "never read", fenced(GOOD.replace("x, 3", "x, 2")))
    status, output, _ = call("resume", batch, "--attempts", 2, "--replies", "replies", "--json")
    tasks = json.loads(output)["tasks"]
    assert (status, [len(task["attempts"]) for task in tasks], tasks[1]["state"]) == (0, [1, 2, 0, 0, 1], "correct")


def test_a_plain_export_has_kernelbenchs_names_and_holds_only_what_passed(batch):
    # In place of the first task, one whose candidate is quick to build the stock way.
    shutil.rmtree(first := batch / "tasks/001-2_triple")
    with create_run(first, header(exporting.TASK), exporting.TASK, bench()) as store:
        add_attempt(store, 2.0, code=exporting.CANDIDATE)
    (batch / "tasks/005-2_triple/attempts/001/candidate.py").write_text("def (")
    status, output, _ = call("export", batch, "-o", "out", "--format", "plain", "--json")
    assert (status, list(json.loads(output)["errors"])) == (1, ["kb/level2/2_triple.py"])
    assert files_of(Path("out")) == {"level_1_problem_2_sample_0_kernel.py": exporting.CANDIDATE.encode()}


def test_check_takes_folders_and_scores_the_first_sample_against_its_whole_level(finished):
    Path("out").mkdir()
    Path("out/level_1_problem_2_sample_0_kernel.py").write_text(GOOD)
    Path("out/level_1_problem_2_sample_1_kernel.py").write_text(WRONG)
    status, output, errors = call("check", finished[1] / "renamed", "out", *QUICK, "--json")
    assert (status, [verdict["status"] for verdict in json_lines(output)]) == (1, ["ok", "wrong"])
    assert "1 (33%)" in errors


def test_check_keeps_a_tasks_verdicts_when_the_machine_then_fails_on_it(finished, lent):
    def fail_on_the_second(source, _):
        if source == WRONG:
            raise MachineError("The GPU has gone.")
        return verdict(2.0)

    lent.evaluator = Watched(lent.evaluator, fail_on_the_second)
    Path("out").mkdir()
    for sample, source in enumerate([GOOD, WRONG]):
        Path(f"out/level_1_problem_2_sample_{sample}_kernel.py").write_text(source)
    status, output, errors = call("check", finished[1] / "renamed", "out", *QUICK, "--json")
    assert (status, [each["status"] for each in json_lines(output)], "has gone" in errors) == (4, ["ok"], True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("batch absent --dry-run", "no folder absent"),
        ("batch runs --dry-run", "no task under"),
        ("batch tasks", "No model is configured"),
        ("batch tasks --replies absent", "no replies at absent"),
        ("batch tasks --dry-run --task-cost 0", "--task-cost"),
        ("batch tasks --dry-run --max-requests 0", "--max-requests"),
        ("batch tasks --dry-run --run-dir runs/moved", "already holds a batch"),
        ("batch tasks --dry-run --samples 0", "--samples"),
        ("optimize tasks/task.py --offline --samples 2 --inputs inputs.pt", "of one task"),
        ("check tasks tasks", "named like level_1_problem_19"),
        ("export moved -o out --attempt 1", "single run"),
        ("export moved -o tasks/task.py", "to a folder"),
        ("resume runs/moved/tasks/001-2_triple --task-cost 1", "for a batch"),
        ("resume moved --inputs inputs.pt", "of one task"),
        ("replay moved --device cuda", "C++ for the CPU"),
        ("show moved 1_broken", "line 1"),
    ],
)
def test_bad_usage_names_its_cause(batch, arguments, cause):
    Path("tasks").mkdir()
    Path("tasks/task.py").write_text(TASK.source)
    status, output, errors = call(*arguments.split(), "--json")
    assert (status, output, list(Path("runs").iterdir())) == (2, "", [batch])
    assert cause in errors
