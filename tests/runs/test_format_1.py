"""format_1 was written by kernelagent 0.1.0, with scripted replies. Never change it: every version must open it."""

import json
import shutil
from pathlib import Path

from sample_runs import NO_CODE, json_lines, kernelagent, write_replies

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
    assert "The winner: attempt 004" in render_report(run)
    assert json.loads(kernelagent("show", FROZEN, "--json").stdout)["best"]["candidate"] == "004"


def test_it_can_be_resumed():
    shutil.copytree(FROZEN, "run")
    replies = write_replies(Path("replies"), *[NO_CODE] * 5)
    done = kernelagent("resume", "run", "--replies", replies, "--attempts", 5, "--json")
    assert done.returncode == 0, done.stderr
    assert [verdict["status"] for verdict in json_lines(done.stdout)[0]["attempts"]] == [*STATUSES, "no_code"]
