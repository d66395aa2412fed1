"""Tasks that share one budget of replies. The verdicts are scripted, since the division depends on their speeds."""

import json
from pathlib import Path

import pytest
from in_process import Lent
from sample_runs import NO_CODE, Watched, copies_of_the_task, fenced, stored_run, verdict, with_floor
from scripted_server import ScriptedServer

from kernelagent.agent.batch.allotting import left_to_gain
from kernelagent.agent.observer import Observer
from kernelagent.agent.optimize import optimize_batch, resume
from kernelagent.agent.options import Author, Options, Target
from kernelagent.runs.batch.record import Limits
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.schema.settings import JudgeSettings

BATCH, CPU = Path("batch"), Target(device="cpu")


@pytest.fixture
def lent(evaluator, monkeypatch):
    """Every task has a floor of a quarter of its time, and a candidate is as fast as it says."""
    watched = Watched(evaluator, lambda source, _: verdict(float(source.split("speedup = ")[1].split()[0])))
    watched.prepare = lambda task: with_floor().preparation
    lent = Lent(watched, monkeypatch)
    lent.evaluate = lambda task, source, seed, **_: watched.evaluate(task, source + "speedup = 1", seed)
    lent.trace = watched.trace
    return lent


def start(author, times, attempts):
    found = [each.model_copy(update={"time_ms": ms}) for each, ms in zip(copies_of_the_task(3), times, strict=False)]
    terms = {"settings": JudgeSettings(baseline="eager"), "limits": Limits(attempts=attempts)}
    options = Options(target=CPU, author=author, run_dir=BATCH, **terms)
    return optimize_batch(found, options, Observer(), {"workload.json": "{}"})


def go_on(author, **limits):
    return resume(BATCH, Options(target=CPU, author=author, limits=Limits(**limits)), Observer())


def allotted(batch):
    return [entry.attempts for entry in batch.manifest.tasks]


def answered(batch):
    return [len(task.attempts) for task in batch_result(batch).tasks]


def answer_offline(text_for, **limits):
    for line in (BATCH / "requests.jsonl").read_text().splitlines():
        id = json.loads(line)["custom_id"]
        (BATCH / "replies" / f"{id}.md").write_text(text_for(id))
    return go_on(Author(replies=BATCH / "replies"), **limits)


@pytest.mark.parametrize(
    ("outcomes", "left"), [([], 0.75), (["wrong"], 0.75), ([0.5], 0.75), ([2.0], 0.25), ([4.0], 0.005)]
)
def test_what_is_left_lies_between_the_floor_and_the_faster_of_baseline_and_candidate(outcomes, left):
    assert left_to_gain(stored_run("run", *outcomes, on=with_floor())) == pytest.approx(left)


def test_the_total_holds_online_and_across_resumes_and_a_small_task_is_never_prepared(lent):
    with ScriptedServer(NO_CODE) as server:
        author = Author(endpoint=EndpointSettings(model="scripted", base_url=server.url))
        batch = start(author, [10, 5, 0.01], attempts=9)
        assert (answered(batch), len(server.requests), batch.manifest.stop) == ([6, 3, 0], 9, "done")
        assert ("2_triple.py" in lent.prepared, "3_triple.py" in lent.prepared) == (True, False)
        assert (BATCH / "workload.json").read_text() == "{}"
        lent.opened.clear()
        assert (answered(go_on(author)), lent.opened) == ([6, 3, 0], [])
        assert (answered(go_on(author, attempts=12)), len(server.requests)) == ([8, 4, 0], 12)


def test_offline_the_later_rounds_follow_the_verdicts(lent):
    assert allotted(start(Author(endpoint=EndpointSettings(offline=True)), [10, 6], attempts=6)) == [1, 1]
    at_the_floor = fenced("class ModelNew:\n    speedup = 4\n")
    batch = answer_offline(lambda id: at_the_floor if id.startswith("triple") else NO_CODE)
    assert (allotted(batch), batch.manifest.stop) == ([1, 3], "waiting")
    lent.prepared.clear()
    for _ in range(2):
        batch = answer_offline(lambda id: NO_CODE)
    assert (answered(batch), batch.manifest.stop, "triple.py" in lent.prepared) == ([1, 5], "done", False)


def test_a_lower_total_takes_back_the_replies_that_have_not_come(lent):
    start(Author(endpoint=EndpointSettings(offline=True)), [10, 10], attempts=6)
    assert allotted(answer_offline(lambda id: NO_CODE)) == [2, 2]
    batch = go_on(Author(), attempts=2)
    assert (answered(batch), batch.manifest.stop, (BATCH / "requests.jsonl").exists()) == ([1, 1], "done", False)
