"""kernelagent 0.1.0 wrote the format_1 folders, with scripted replies. Never change them: every version opens them."""

import json
import shutil
from pathlib import Path

from in_process import Lent, command
from sample_runs import NO_CODE, json_lines, write_replies

from kernelagent.runs.report.page import render_report
from kernelagent.runs.store import read_run

FROZEN = Path(__file__).parent / "format_1"
STATUSES = ["wrong", "no_code", "build_error", "ok"]


def test_it_opens():
    run = read_run(FROZEN)
    assert [attempt.result.status for attempt in run.attempts] == STATUSES
    assert [attempt.parent for attempt in run.attempts] == [None, "001", "001", "003"]
    assert (run.best.id, run.best.recheck.status, run.best.code) == ("004", "ok", (FROZEN / "best.py").read_text())
    assert (run.task.helpers, run.header.endpoint.model) == ({"sizes.py": "SIZE = 64\n"}, "scripted")
    assert run.usage.cost_usd > 0 and run.attempts[1].reply.cut_off
    assert run.settings.frozen_weights
    assert "The winner: attempt 004" in render_report(run)
    assert json.loads(command("show", FROZEN, "--json").stdout)["best"]["candidate"] == "004"


def test_it_keeps_the_figures_that_it_stored():
    run, stored = read_run(FROZEN), json.loads((FROZEN / "attempts/004/recheck-1.json").read_text())
    shown = run.best.result.model_dump()
    assert shown["time_ms"] == stored["time_ms"] and shown["speedup"] == stored["speedup"] | {
        "best": None,
        "tf32": None,
    }
    assert stored["timing"].items() <= shown["timing"].items()
    assert run.preparation.eager_ms == json.loads((FROZEN / "benches/1.json").read_text())["preparation"]["eager_ms"]


def test_it_keeps_the_winner_that_it_reported_even_if_another_took_less_time():
    shutil.copytree(FROZEN.with_name("format_1_search"), "run")
    first = Path("run/attempts/001/verdict-1.json")
    verdict = json.loads(first.read_text())
    for timed in [verdict, *verdict["sizes"]]:
        timed["time_ms"] = 1e-6
    first.write_text(json.dumps(verdict))
    assert read_run(Path("run")).best.id == "002"


def test_it_can_be_resumed(evaluator, monkeypatch):
    Lent(evaluator, monkeypatch)
    shutil.copytree(FROZEN, "run")
    replies = write_replies(Path("replies"), *[NO_CODE] * 5)
    done = command("resume", "run", "--replies", replies, "--attempts", 5, "--json")
    assert done.returncode == 0, done.stderr
    assert [verdict["status"] for verdict in json_lines(done.stdout)[0]["attempts"]] == [*STATUSES, "no_code"]
    run = read_run(Path("run"))
    assert (run.header.format, run.header.bench) == (2, 2) and run.best.result.speedup.best
    assert Path("run/attempts/004/recheck-1.json").read_bytes() == (FROZEN / "attempts/004/recheck-1.json").read_bytes()


def test_a_waiting_run_with_sizes_steering_and_a_sweep_opens_and_takes_its_reply(evaluator, monkeypatch):
    Lent(evaluator, monkeypatch)
    shutil.copytree(FROZEN.with_name("format_1_search"), "run")
    run = read_run(Path("run"))
    given, tuned, pending = run.attempts
    assert [each.goal for each in run.attempts] == ["given", "tune", "improve"]
    assert (run.best, run.pending, run.header.stop) == (tuned, [pending], "waiting")
    assert [variant.constants for variant in given.variants] == [tuned.constants] == [{"WAIT_MS": "0"}]
    assert [each.size for each in tuned.result.sizes] == [{"rows": 2}, {"rows": 8}]
    assert run.header.steering.hints == ["Keep it simple."]
    assert run.preparation.profile.operators[0].name == run.bench.trace.kernels[0].name == "mul"
    assert any(kernel.own for kernel in tuned.trace.kernels)
    assert "The winner: attempt 002" in render_report(run)
    Path("double-003-c640c0f1b6.md").write_text(NO_CODE)
    done = command("resume", "run", "--replies", "double-003-c640c0f1b6.md", "--attempts", 1, "--json")
    assert done.returncode == 0, done.stderr
    assert [verdict["status"] for verdict in json_lines(done.stdout)[0]["attempts"]] == ["no_code"]


def test_a_batch_opens():
    tasks = json.loads(command("show", FROZEN.with_name("format_1_batch"), "--json").stdout)["tasks"]
    assert {each["task"]: each["state"] for each in tasks} == {"tasks/double.py": "correct", "tasks/zero.py": "refused"}
    assert tasks[0]["best"]["status"] == "ok" and "same output" in tasks[1]["error"]
