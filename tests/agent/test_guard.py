"""Nothing is paid for on a machine where a right kernel fails."""

import json
import shutil
import threading
from pathlib import Path

import pytest
from in_process import Lent, call
from sample_runs import NO_CODE, QUICK, Watched, stored_run, verdict, write_replies, write_task
from scripted_server import ScriptedServer

from kernelagent.agent.guard import guarding, try_known_good
from kernelagent.agent.observer import Observer
from kernelagent.errors import MachineError
from kernelagent.sandbox.devices import known_good
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.devices.pool import Pool
from kernelagent.schema.settings import JudgeSettings, UserData


def test_a_compiler_without_its_headers_costs_no_token_and_leaves_no_folder(monkeypatch):
    compiler = Path("g++").absolute()
    compiler.write_text(f'#!/bin/sh\nexec {shutil.which("g++")} -nostdinc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with ScriptedServer(NO_CODE) as server:
        status, _, errors = call("optimize", write_task(), "--model", "m", "--base-url", server.url, *QUICK)
    assert (status, server.requests, Path("runs").exists()) == (4, [], False)
    assert all(part in errors for part in ("known to be good fails here", "No such file", "Set CXX")), errors


@pytest.fixture
def broken(evaluator, monkeypatch):
    watched = Watched(evaluator, lambda *_: verdict("runtime_error", "no kernel image"))
    Lent(watched, monkeypatch)
    return watched


@pytest.mark.parametrize("command", ["batch", "resume a run", "resume a batch", "offline"])
def test_every_command_that_pays_is_stopped(broken, command):
    task = write_task()
    if command == "resume a run":
        stored_run("stored", "wrong")
    elif command == "resume a batch":
        assert call("batch", task, "--dry-run", "--run-dir", "stored", *QUICK)[0] == 0
    begun = {"batch": ["batch", task, *QUICK], "offline": ["optimize", task, "--offline", *QUICK]}
    with ScriptedServer(NO_CODE) as server:
        status, _, errors = call(*begun.get(command, ["resume", "stored"]), "--model", "m", "--base-url", server.url)
    assert (status, server.requests, "no kernel image" in errors) == (4, [], True), errors


@pytest.mark.parametrize("command", ["optimize", "batch"])
def test_replies_from_files_need_no_guard(broken, command):
    status, _, _ = call(command, write_task(), "--replies", write_replies(Path("replies"), NO_CODE), *QUICK)
    assert (status, broken.calls) == (1, [])


def test_doctor_tries_the_kernel_too(broken):
    status, output, _ = call("doctor", "--json")
    (problem,) = [finding for finding in json.loads(output)["findings"] if finding["state"] == "problem"]
    assert (status, problem["subject"], "no kernel image" in problem["detail"]) == (4, "Test kernel", True)


def test_where_builds_disturb_no_clock_it_runs_beside_the_preparation(evaluator):
    begun = threading.Event()
    watched = Watched(evaluator, lambda *_: begun.set() or verdict("wrong"))
    watched.slots = 2
    with pytest.raises(MachineError, match="known to be good"), guarding(watched, Observer()):
        assert begun.wait(300)


def test_every_device_of_a_pool_is_tried(evaluator):
    members = [Watched(evaluator, lambda *_: verdict(1.0)) for _ in range(2)]
    try_known_good(Pool(members), Observer())
    assert [len(member.calls) for member in members] == [1, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernel_is_good_whatever_the_terms_of_the_users_task(device):
    Path("weights.safetensors").write_text("for another model")
    settings, data = JudgeSettings(dtype="float16", timeout=0.001), UserData(weights=Path("weights.safetensors"))
    with LocalEvaluator(device, settings, data=data) as local:
        watched = Watched(local)
        try_known_good(watched, Observer())
    assert [source for source, _, _ in watched.calls] == [known_good.candidate(device)]
