"""Runs that are stored outside ./runs."""

import json
import shutil
from pathlib import Path

import pytest
from in_process import Lent, call
from sample_runs import NO_CODE, QUICK, stored_run, write_replies, write_task

from kernelagent.runs.catalog import find_run, link_into_runs, stored_runs


@pytest.mark.parametrize("command", ["optimize", "batch"])
def test_latest_finds_what_was_made_with_run_dir(evaluator, monkeypatch, command):
    Lent(evaluator, monkeypatch)
    stored_run("runs/earlier")
    replies = write_replies(Path("replies"), NO_CODE)
    call(command, write_task(), "--replies", replies, "--run-dir", "far/away", *QUICK)
    assert Path(json.loads(call("show", "latest", "--json")[1])["run"]).samefile("far/away")


def test_each_run_is_listed_once_and_for_as_long_as_it_exists():
    for folder in ["a/run", Path("b/run").absolute(), "runs/own"]:
        stored_run(folder)
        link_into_runs(Path(folder), pytest.fail)
        link_into_runs(Path(folder), pytest.fail)
    assert sorted(run.name for run in stored_runs()) == ["own", "run", "run-2"]
    assert find_run("run-2").samefile("b/run")
    shutil.rmtree("a")
    assert sorted(run.name for run in stored_runs()) == ["own", "run-2"]


def test_a_run_goes_on_where_it_cannot_be_listed():
    Path("runs").touch()
    notes = []
    link_into_runs(stored_run("elsewhere").folder, notes.append)
    assert "`latest` will not find it" in notes[0]
