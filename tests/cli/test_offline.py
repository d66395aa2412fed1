"""Offline rounds, for a run and for a batch."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from in_process import Lent, call
from openai.types.chat import ChatCompletion
from sample_runs import GOOD, NO_CODE, QUICK, TASK, fenced, files_of, write_task
from scripted_server import ScriptedServer

import kernelagent
from kernelagent.errors import MachineError
from kernelagent.runs.store import read_run

RUN = Path("run")
MODEL = "gpt-4o-2024-08-06"


@pytest.fixture(autouse=True)
def lent(evaluator, monkeypatch):
    return Lent(evaluator, monkeypatch)


def begin(*options, folder=RUN):
    status, output, errors = call("optimize", write_task(), "--offline", "--run-dir", folder, *QUICK, *options)
    assert status == 3, errors
    return output


def requests(folder=RUN):
    lines = (folder / "requests.jsonl").read_text().splitlines()
    return {line["custom_id"]: line for line in map(json.loads, lines)}


def result(id, text, finish="stop"):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text}}
    usage = {"prompt_tokens": 2000, "completion_tokens": 1000, "total_tokens": 3000}
    body = ChatCompletion(id="c", object="chat.completion", created=1, model=MODEL, choices=[choice], usage=usage)
    return {"id": "batch_req_1", "custom_id": id, "response": {"status_code": 200, "body": body.model_dump()}}


def save(path, *lines, encoding="utf-8"):
    text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\r\n" for line in lines)
    Path(path).write_bytes(text.encode(encoding))
    return path


def test_the_requests_are_in_the_batch_format_and_as_text():
    begin("--model", MODEL, "--temperature", 0.5, "--max-tokens", 99, "--extra-body", '{"top_p": 0.9}')
    pending = read_run(RUN).pending
    assert len(requests()) == len(pending) > 1
    for (id, line), attempt in zip(requests().items(), pending, strict=True):
        messages = [message.model_dump() for message in attempt.request.messages]
        body = {"model": MODEL, "messages": messages, "temperature": 0.5, "max_completion_tokens": 99, "top_p": 0.9}
        assert line == {"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", id)
        assert all(each["content"] in (RUN / f"requests/{id}.txt").read_text() for each in messages)


def test_a_model_can_be_named_later_with_no_device(lent):
    assert "name no model" in begin()
    before = requests()
    assert not any("model" in line["body"] for line in before.values())
    assert call("resume", RUN, "--offline", "--model", MODEL, "--attempts", 20)[0] == 3
    assert (list(requests()), len(lent.opened)) == (list(before), 1)
    assert {line["body"]["model"] for line in requests().values()} == {MODEL}


def test_the_printed_command_plays_a_moved_run_to_its_end(lent):
    begin("--attempts", 2)
    moved = Path(shutil.move(RUN, "my run"))
    output = call("show", moved)[1]
    command = shlex.split(re.search(r"kernelagent (resume .*)  #", output)[1])
    statuses = []
    for text in (NO_CODE, fenced(GOOD)):
        (id,) = requests(moved)
        save(moved / f"replies/{id}.md", text.replace("    ", "\N{NO-BREAK SPACE}" * 4), encoding="utf-16")
        status, output, errors = call(*command, "--json")
        statuses.append(status)
        assert "Skipped" not in errors and "already" not in errors
    ended = json.loads(output)
    assert (statuses, [each["status"] for each in ended["attempts"]]) == ([3, 0], ["no_code", "ok"])
    assert (ended["usage"]["estimated"], ended["usage"]["cost_usd"]) == (True, None)
    assert not (moved / "requests.jsonl").exists() and files_of(moved / "requests") == {}
    assert (call(*command)[0], len(lent.opened)) == (0, 3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"response": None, "error": {"code": "batch_expired", "message": "Too late."}}, "Too late. (batch_expired)"),
        ({"response": {"status_code": 429, "body": {"error": {"message": "Slow down"}}}}, "status 429, Slow down"),
        ({"response": {"status_code": 200, "body": {"choices": [{"message": {"content": " \n"}}]}}}, "is empty"),
        ({"response": {"status_code": 200, "body": "<html>"}}, "a web page"),
        ({"method": "POST", "body": {}}, "it is the request"),
    ],
)
def test_a_failed_reply_stays_pending_and_starts_nothing(lent, line, cause):
    begin()
    before = requests()
    failed, *missing = before
    status, output, _ = call("resume", RUN, "--replies", save("errors.jsonl", {"custom_id": failed} | line))
    assert (status, requests(), len(lent.opened)) == (3, before, 1)
    assert re.search(rf"{failed} is still pending \(errors.jsonl, line 1\): .*{re.escape(cause)}", output)
    assert f"no reply in errors.jsonl: {missing[0]}" in output


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("PK\3\4\0\0{}", "utf-8"), ("{{\\rtf1 {}}}", "ascii"), ("<!DOCTYPE html>{}", "utf-8")],
)
def test_a_reply_that_is_not_plain_text_uses_up_no_attempt(text, encoding):
    begin("--attempts", 1)
    (id,) = requests()
    output = call("resume", RUN, "--replies", save(f"{id}.md", text.format(fenced(GOOD)), encoding=encoding))[1]
    assert ("not plain text" in output, list(requests())) == (True, [id])


def test_replies_to_other_requests_are_never_taken():
    begin(folder=Path("other"))
    begin()
    save("out.jsonl", *(result(id, fenced(GOOD)) for id in requests(Path("other"))))
    assert "answer no request of this run" in call("resume", RUN, "--replies", "out.jsonl")[1]
    assert "it is the request" in call("resume", RUN, "--replies", RUN / "requests")[1]
    assert "Skipped, as they are neither" in call("resume", RUN, "--replies", save("1.md", fenced(GOOD)))[1]
    assert read_run(RUN).answered == []
    status, _, errors = call("optimize", "triple.py", "--replies", "out.jsonl")
    assert (status, "replies to offline requests" in errors) == (2, True)


@pytest.mark.parametrize(("prices", "cost"), [("", 0.0075), ("1,4", 0.003)])
def test_a_messy_folder_gives_up_its_replies_at_half_price_before_the_device_is_touched(monkeypatch, prices, cost):
    begin()
    first, second, *rest = requests()
    expired = {"custom_id": first, "error": {"message": "Expired."}}
    save(RUN / "replies/errors.jsonl", expired, result(first, "Let me", "length"), encoding="utf-8-sig")
    save(
        RUN / "replies/output.jsonl", '{"custom_id": "cut', "", result(first, "é\u2028"), result(second, None, "length")
    )

    def lost(*_, **__):
        raise MachineError("The GPU has gone.")

    monkeypatch.setattr("kernelagent.sandbox.devices.opening.open_evaluator", lost)
    monkeypatch.setenv("KERNELAGENT_PRICES", prices)
    status, output, _ = call("resume", RUN, "--replies", RUN / "replies")
    run = read_run(RUN)
    assert (status, run.header.stop, list(requests()) if rest else []) == (4, None, rest)
    assert [(each.reply.text, each.reply.cut_off) for each in run.answered] == [("é\u2028", False), ("", True)]
    assert [each.reply.usage.cost_usd for each in run.answered] == [pytest.approx(cost)] * 2
    assert f"{first} has 2 replies" in output and "damaged or no result of the Batch format: run/replies/out" in output


def test_a_hint_leaves_the_requests_that_may_be_on_their_way_and_reaches_the_next_round(lent):
    begin("--attempts", 2)
    before = requests()
    status, output, _ = call("resume", RUN, "--hint", "Mind the gap.")
    assert (status, "from the next round" in output, requests(), len(lent.opened)) == (3, True, before, 1)
    call("resume", RUN, "--replies", save("out.jsonl", *(result(id, NO_CODE) for id in before)))
    assert "Mind the gap." in (RUN / "requests.jsonl").read_text()


def test_a_run_moves_to_an_endpoint_and_back():
    assert kernelagent.optimize(write_task(), offline=True, attempts=1, run_dir=RUN).stop == "waiting"
    (line,) = requests().values()
    with ScriptedServer(NO_CODE) as server:
        assert call("resume", RUN, "--model", "m", "--base-url", server.url)[0] == 1
        assert not (RUN / "requests.jsonl").exists()
        assert call("resume", RUN, "--offline", "--attempts", 2)[0] == 3
    assert [request.body["messages"] for request in server.requests] == [line["body"]["messages"]]
    assert [line["body"]["model"] for line in requests().values()] == ["m"]


def test_a_batch_prepares_only_the_tasks_that_have_a_new_reply(lent):
    zeros = TASK.source.replace("3 * x", "torch.zeros_like(x)")
    for name, source in {"a/triple": TASK.source, "b/triple": TASK.source, "b/zeros": zeros}.items():
        Path("tasks", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tasks", f"{name}.py").write_text(source)
    options = ["--offline", "--attempts", 1, "--hint", "Mind the gap.", "--run-dir", RUN, "--unconfined", *QUICK]
    status, output, _ = call("batch", "tasks", *options)
    assert (status, "kernelagent resume run --replies run/replies --device cpu --unconfined" in output) == (3, True)
    assert "send run/requests.jsonl" in call("show", RUN, "a/triple")[1]
    first, second = requests()
    assert (RUN / "requests.jsonl").read_text().count("Mind the gap.") == 2
    lent.prepared.clear()

    def go_on(*lines):
        status, output, errors = call("resume", RUN, "--replies", save("out.jsonl", *lines), "--json")
        taken_up = re.findall(r"Working on (\d) of", errors)
        return status, [task["state"] for task in json.loads(output)["tasks"]], taken_up, len(lent.opened)

    replies = [result(first, NO_CODE), result(second, fenced(GOOD))]
    assert go_on() == (3, ["waiting", "waiting", "refused"], [], 1)
    assert go_on(replies[0]) == (3, ["none_correct", "waiting", "refused"], ["1"], 2)
    assert list(requests()) == [second]
    assert go_on(*replies) == (0, ["none_correct", "correct", "refused"], ["1"], 3)
    assert go_on(*replies) == (0, ["none_correct", "correct", "refused"], [], 3)
    assert (lent.prepared, (RUN / "requests.jsonl").exists()) == ({"triple.py", "known_good_0.py"}, False)


def test_a_batch_and_a_task_resumed_alone_both_drop_a_request_that_the_other_got_a_reply_to():
    Path("tasks").mkdir()
    write_task(Path("tasks"))
    call("batch", "tasks", "--offline", "--attempts", 3, "--run-dir", RUN, *QUICK)
    [alone] = (RUN / "tasks").iterdir()
    [first] = requests()
    assert call("resume", alone, "--replies", save("out.jsonl", result(first, NO_CODE)))[0] == 3
    [second] = requests()
    assert list(requests(alone)) == [second] != [first]
    assert call("resume", RUN, "--replies", save("out.jsonl", result(second, NO_CODE)))[0] == 3
    assert (second in requests(), (alone / "requests.jsonl").exists()) == (False, False)


def test_a_batch_whose_cost_is_spent_asks_for_no_more(lent):
    Path("tasks").mkdir()
    write_task(Path("tasks"))
    call("batch", "tasks", "--offline", "--model", MODEL, "--attempts", 2, "--max-cost", 0.005, "--run-dir", RUN)
    save("out.jsonl", *(result(id, NO_CODE) for id in requests()))
    for _ in range(2):
        status, output, _ = call("resume", RUN, "--replies", "out.jsonl", "--json")
        assert (status, json.loads(output)["stop"], len(lent.opened)) == (1, "cost", 2)
    assert not (RUN / "requests.jsonl").exists()
    assert (call("resume", RUN, "--max-cost", 1)[0], len(requests())) == (3, 1)
