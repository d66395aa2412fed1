"""What a cut-off, a filter or a failing endpoint costs a run or a batch."""

import json
import threading
from pathlib import Path

import pytest
from in_process import Lent, call
from sample_runs import NO_CODE, QUICK, WRONG, copies_of_the_task, fenced, write_task
from scripted_server import Response, ScriptedServer, delta, error, limited, reply

from kernelagent.agent.observer import Observer
from kernelagent.agent.optimize import optimize_batch
from kernelagent.agent.options import read_options
from kernelagent.errors import EndpointError
from kernelagent.runs.store import read_run

RUN = Path("run")
FLAGGED = {"message": "Invalid prompt: your prompt was flagged.", "code": "invalid_prompt"}


@pytest.fixture(autouse=True)
def lent(evaluator, monkeypatch):
    monkeypatch.setenv("KERNELAGENT_PRICES", "0,1000")
    return Lent(evaluator, monkeypatch)


def optimize(server, *options):
    return call("optimize", write_task(), "--model", "m", "--base-url", server.url, "--run-dir", RUN, *QUICK, *options)


def asked(server):
    return ["".join(each["content"] for each in request.body["messages"]) for request in server.requests]


def test_a_reply_that_a_low_default_cuts_off_costs_no_attempt():
    with ScriptedServer(limited(NO_CODE, needs=6000, default=4000)) as server:
        optimize(server, "--attempts", 2)
    replies = [attempt.reply for attempt in read_run(RUN).attempts]
    assert [(each.text, each.usage.cost_usd) for each in replies] == [(NO_CODE, 10), (NO_CODE, 6)]
    assert [request.body.get("max_tokens") for request in server.requests] == [None, 32768, 32768]


def test_it_is_not_asked_for_again_once_the_money_is_spent():
    with ScriptedServer(limited(NO_CODE, needs=6000, default=4000)) as server:
        optimize(server, "--attempts", 2, "--max-cost", 3)
    run = read_run(RUN)
    assert (run.header.stop, run.usage.cost_usd, len(server.requests)) == ("cost", 4, 1)


def test_what_a_request_has_cost_before_the_run_stops_is_counted_after_a_resume():
    model, broken = limited(NO_CODE, needs=3000, default=2000), Response([delta(content="x" * 4000)], then="drop")
    with ScriptedServer(model, broken, error(429, "No credit", "insufficient_quota"), model) as server:
        assert optimize(server, "--attempts", 1)[0] == 4
        call("resume", RUN, "--max-tokens", 3000)
    assert read_run(RUN).usage.cost_usd == 2 + 1 + 3


@pytest.mark.parametrize("blocked", [error(400, **FLAGGED), reply("The cause", finish="content_filter")])
def test_a_blocked_request_costs_its_attempt_and_the_next_is_worded_otherwise(blocked):
    with ScriptedServer(fenced(WRONG), blocked, NO_CODE) as server:
        status, output, errors = optimize(server, "--attempts", 3)
    verdicts = [attempt.verdict for attempt in read_run(RUN).attempts]
    assert (status, [each.status for each in verdicts]) == (1, ["wrong", "no_code", "no_code"])
    assert "content filter" in verdicts[1].message and "content filter" in output + errors
    replayed = json.loads(call("replay", RUN, "--json")[1])["attempts"]
    assert replayed[1]["message"] == verdicts[1].message
    assert ["Say what caused" in text for text in asked(server)] == [False, True, False]
    assert WRONG in asked(server)[2] and len(asked(server)[2]) < len(asked(server)[1])


def test_a_blocked_request_is_not_taken_for_the_price_of_a_reply():
    dear = reply(NO_CODE, usage={"completion_tokens": 5000})
    with ScriptedServer(error(400, **FLAGGED), dear) as server:
        optimize(server, "--attempts", 10, "--max-cost", 3)
    assert (read_run(RUN).usage.cost_usd, len(server.requests)) == (5, 2)


def test_a_blocked_offline_request_does_not_stay_pending():
    def pending():
        return json.loads((RUN / "requests.jsonl").read_text())

    call("optimize", write_task(), "--offline", "--run-dir", RUN, *QUICK, "--attempts", 2)
    first = pending()
    response = {"status_code": 400, "body": {"error": FLAGGED}}
    Path("errors.jsonl").write_text(json.dumps({"custom_id": first["custom_id"], "response": response}))
    assert call("resume", RUN, "--replies", "errors.jsonl")[0] == 3
    assert "content filter" in read_run(RUN).attempts[0].verdict.message
    assert ["Estimate each" in str(line["body"]) for line in (first, pending())] == [True, False]


def test_when_the_credit_runs_out_a_batch_stores_the_replies_under_way():
    is_ending = threading.Event()

    class Watching(Observer):
        def note(self, text):
            if "under way" in text:
                is_ending.set()

    def accepted(_):
        assert is_ending.wait(120)
        return NO_CODE

    with ScriptedServer(accepted, error(402, "No credit")) as server, pytest.raises(EndpointError, match="credit"):
        options = read_options("eager", model="m", base_url=server.url, attempts=2, run_dir=RUN)
        optimize_batch(copies_of_the_task(2), options, Watching())
    runs = [read_run(header.parent) for header in RUN.rglob("run.json")]
    assert [attempt.reply.text for run in runs for attempt in run.answered] == [NO_CODE]
    assert len(server.requests) == 2


@pytest.mark.parametrize("depth", [65, 220, 600, 5000])
def test_an_extra_body_that_is_too_deep_is_refused_before_anything_is_stored(depth):
    body = '{"a":' * depth + "1" + "}" * depth
    status, _, errors = call("optimize", write_task(), "--offline", "--run-dir", RUN, "--extra-body", body)
    assert (status, "--extra-body: it is nested" in errors, RUN.exists()) == (2, True, False)


def test_the_deepest_extra_body_is_stored_and_read_again():
    body = '{"a":' * 64 + "1" + "}" * 64
    assert call("optimize", write_task(), "--offline", "--run-dir", RUN, *QUICK, "--extra-body", body)[0] == 3
    assert read_run(RUN).header.endpoint.extra_body == json.loads(body)
