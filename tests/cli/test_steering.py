"""The options that steer a search or add checks, and the dry runs."""

import csv
import json
import re
from pathlib import Path

import pytest
from in_process import Lent, call
from sample_runs import GOOD, NO_CODE, QUICK, TASK, bench, stored_run, write_replies, write_task
from scripted_server import ScriptedServer

import kernelagent
from kernelagent.agent.observer import Observer
from kernelagent.agent.search.resuming import adopt_bench
from kernelagent.api import CheckOptions, OptimizeOptions
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Budget
from kernelagent.runs.store import open_run, read_run
from kernelagent.schema.settings import UserData


@pytest.fixture(autouse=True)
def lent(evaluator, monkeypatch):
    write_task()
    return Lent(evaluator, monkeypatch)


@pytest.mark.parametrize(
    ("command", "keywords", "unlike"), [("optimize", OptimizeOptions, "dry_run"), ("check", CheckOptions, "ray")]
)
def test_the_api_has_a_keyword_for_each_option(command, keywords, unlike):
    options = {name.replace("-", "_") for name in re.findall(r"^  --([a-z-]+)", call(command, "--help")[1], re.M)}
    assert options ^ keywords.__optional_keys__ == {unlike, "json"}


def test_the_api_refuses_a_misspelt_keyword():
    with pytest.raises(TypeError, match=r"'max_costs'.* max_cost,"):
        kernelagent.optimize("triple.py", offline=True, max_costs=1)
    with pytest.raises(TypeError, match="'attempts'"):
        kernelagent.check("triple.py", "triple.py", attempts=1)


def test_a_dry_run_shows_what_is_then_sent_and_stores_nothing():
    options = ["triple.py", "--attempts", 1, "--hint", "First.", "--hint", "Second.", *QUICK]
    status, output, _ = call("optimize", *options, "--dry-run")
    assert (status, [path.name for path in Path().iterdir()]) == (0, ["triple.py"])
    assert re.search(r"Profile +mul 100%.*\nFloor +\S+ ms", output)
    with ScriptedServer(NO_CODE) as server:
        call("optimize", *options, "--model", "m", "--base-url", server.url)
    system, user = (message["content"] for message in server.requests[0].body["messages"])
    assert "First." in user and "Second." in user
    assert all(re.sub(r"[\d.]+", "", text.strip()) in re.sub(r"[\d.]+", "", output) for text in (system, user))


def test_the_api_takes_a_dry_run_and_templates():
    Path("mine").mkdir()
    Path("mine/system.md.jinja").write_text("Be quick.")
    result = kernelagent.optimize("triple.py", dry_run=True, templates="mine", hint="One hint.", attempts=1)
    ((system, user),) = [request.messages for request in result.requests]
    assert (result.run, system.content, "One hint." in user.content) == (None, "Be quick.", True)


def test_templates_that_drop_a_hint_are_told_of():
    Path("mine").mkdir()
    Path("mine/user.md.jinja").write_text("{{ task }}")
    output = call("optimize", "triple.py", "--dry-run", "--templates", "mine", "--hint", "One hint.", *QUICK)[1]
    assert "Add {{ hints }}" in output and "Waiting for" not in output


def test_a_run_that_its_batchs_total_stopped_goes_on_alone(monkeypatch):
    with ScriptedServer(NO_CODE) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        endpoint = EndpointSettings(model="m", base_url=server.url)
        stored_run("run", stop="cost", endpoint=endpoint, budget=Budget(attempts=1))
        call("resume", "run")
    assert (len(server.requests), read_run(Path("run")).header.stop) == (1, "attempts")


def test_a_batch_in_which_nothing_qualifies_gives_each_cause_plainly():
    Path("triple.py").write_text(TASK.source.replace("3 * x", "torch.zeros_like(x)"))
    status, output, _ = call("batch", ".", "--dry-run", "--run-dir", "batch", *QUICK)
    assert (status, "triple.py: refused, The reference gives" in output) == (1, True)
    assert "Measured on" not in output and "--model" not in output


def test_a_batchs_dry_run_gives_the_floor_and_the_slowest_operator():
    status, output, errors = call("batch", ".", "--dry-run", "--run-dir", "batch", "--json", *QUICK)
    (task,) = json.loads(output)["tasks"]
    row = next(csv.DictReader(Path("batch/summary.csv").read_text().splitlines()))
    assert (status, task["slowest_operator"], row["slowest_operator"], "mul (100%)" in errors) == (
        0,
        "mul",
        "mul",
        True,
    )
    assert float(row["floor_ms"]) == pytest.approx(task["floor_ms"], rel=1e-4)


def test_resume_adds_hints_and_candidates_and_shows_them():
    write_replies(Path("replies"), NO_CODE)
    Path("mine.py").write_text(GOOD)
    call("optimize", "triple.py", "--replies", "replies", "--hint", "Old.", "--variants", 3, "--run-dir", "run")
    status, output, _ = call("resume", "run", "--start-from", "mine.py", "--hint", "New.", "--json")
    header = read_run(Path("run")).header
    assert (status, json.loads(output)["best"]["candidate"]) == (0, "002")
    assert (header.steering.hints, header.budget.variants) == (["Old.", "New."], 3)
    assert re.search(r"002 +given +ok", call("show", "run")[1])
    assert re.search(r"002 +given +ok .* ok ", call("replay", "run")[1])
    call("resume", "run", "--hint", "", "--hint", "Only.")
    assert read_run(Path("run")).header.steering.hints == ["Only."]


def test_the_users_tensors_reach_the_evaluator_and_are_repeated_but_not_stored(lent):
    write_replies(Path("replies"), NO_CODE)
    tensors = ["--weights", "secret.safetensors", "--weights-prefix", "a.b.", "--inputs", "private.pt"]
    output = call("optimize", "triple.py", "--replies", "replies", "--dtype", "bfloat16", "--run-dir", "run", *tensors)[
        1
    ]
    assert lent.opened[0]["data"] == UserData(weights="secret.safetensors", prefix="a.b.", inputs="private.pt")
    assert lent.opened[0]["settings"].dtype == "bfloat16"
    assert re.search(f"kernelagent resume run .*{' '.join(tensors)}", output)
    assert not re.search("secret|private", Path("run/run.json").read_text())


def test_a_run_never_goes_on_silently_without_the_tensors_that_it_was_checked_on(lent):
    stored_run("run", "no_code", on=bench(user_weights=True, user_inputs=2), stop="attempts")
    status, _, errors = call("resume", "run", "--inputs", "inputs.pt")
    assert (status, "Pass --weights FILE again" in errors, lent.opened) == (2, True, [])
    assert "without them. Pass --weights FILE and --inputs FILE." in call("replay", "run")[1]
    assert "--weights FILE --inputs FILE" in call("show", "run")[1]


@pytest.mark.parametrize(("digest", "still_judged"), [("then", True), ("other", False)])
def test_verdicts_hold_only_for_the_tensors_that_they_were_given_on(digest, still_judged):
    stored_run("run", 2.0, on=bench(user_weights=True, user_digest="then"), stop="attempts")
    with open_run(Path("run")) as store:
        adopt_bench(store, bench(user_weights=True, user_digest=digest), Observer())
        assert store.run.attempts[0].judged == still_judged
