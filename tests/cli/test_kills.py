"""Kills the real command at random moments, and resumes it each time."""

import json
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from borrowing import lending
from in_process import Lent, call
from sample_runs import KERNELAGENT, NO_CODE, QUICK, candidate, fenced, files_of, write_task
from scripted_server import ScriptedServer, hang, reply

from kernelagent.runs.store import read_run

RUN = Path("run")
KILLS = 10


@pytest.fixture
def warm_command(evaluator, monkeypatch):
    with lending(Lent(evaluator, monkeypatch)) as command:
        yield command


def steps_stored():
    files = files_of(RUN / "attempts")
    return {name: content for name, content in files.items() if Path(name).name.startswith(("reply", "verdict"))}


def test_no_stored_step_is_lost_and_no_answered_request_is_sent_again(warm_command):
    chance, asked_again = random.Random(4), []

    def answer(request):
        for attempt in read_run(RUN).answered:
            if [message.model_dump() for message in attempt.request.messages] == request.body["messages"]:
                asked_again.append(attempt.id)
        serial = len(server.requests)
        time.sleep(0.05)
        code = candidate(factor=3 if serial % 2 else 4, before=f"serial = {serial}")
        return reply(fenced(code) if serial % 3 == 1 else f"{NO_CODE} {serial}")

    with ScriptedServer(answer) as server:
        endpoint = ["--model", "scripted", "--base-url", server.url]
        command = ["optimize", write_task(), *QUICK, *endpoint, "--run-dir", RUN, "--attempts", "1000"]
        stored = {}
        for kill in range(KILLS):
            program = warm_command if kill else KERNELAGENT
            with subprocess.Popen([*program, *command], stdout=subprocess.DEVNULL) as process:
                try:
                    # Most kills are aimed at the search, since start-up takes far longer and writes nothing.
                    if kill % 4 != 3:
                        server.wait_for_requests(len(server.requests) + chance.randint(1, 2), timeout=900)
                    time.sleep(chance.uniform(0, chance.choice([0.06, 0.12, 1.5])))
                finally:
                    process.kill()
            assert process.returncode == -signal.SIGKILL
            assert stored.items() <= steps_stored().items()
            stored, command = steps_stored(), ["resume", RUN]
        attempts = len(read_run(RUN).answered) + 1
        status, output, _ = call("resume", RUN, "--attempts", attempts, "--json")

    assert asked_again == []
    assert stored.items() <= steps_stored().items()
    result = json.loads(output)
    assert [verdict["candidate"] for verdict in result["attempts"]] == [f"{n:03}" for n in range(1, attempts + 1)]
    assert {verdict["status"] for verdict in result["attempts"]} <= {"ok", "wrong", "no_code"}
    assert status == (0 if result["best"] else 1)


def test_an_interrupt_is_clean_and_a_second_process_is_refused(warm_command):
    with ScriptedServer(NO_CODE, hang("Thinking")) as server:
        command = ["optimize", write_task(), *QUICK, "--model", "m", "--base-url", server.url, "--run-dir", RUN]
        # Of the first round's three requests, one is answered and two hang.
        for program, number, requests in [(KERNELAGENT, signal.SIGINT, 3), (warm_command, signal.SIGTERM, 5)]:
            with subprocess.Popen(
                [*program, *command, "--json"],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                # A shell that runs the tests in the background has them ignore Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            ) as process:
                try:
                    server.wait_for_requests(requests)
                    second, _, refusal = call("resume", RUN)
                    process.send_signal(number)
                    output, errors = process.communicate(timeout=120)
                finally:
                    process.kill()
            assert (second, "Another process" in refusal) == (2, True)
            assert process.returncode == 130
            go_on = f"kernelagent resume run --base-url {server.url} --device cpu"
            assert errors.endswith(f"Interrupted.\nThe run is stored. To go on: {go_on}\n")
            assert "Traceback" not in errors
            assert json.loads(output)["stop"] is None
            assert (len(read_run(RUN).answered), len(read_run(RUN).pending), len(server.requests)) == (1, 2, requests)
            command = go_on.split()[1:]
