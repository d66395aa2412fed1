"""The figures, and the forms that they come in, from batches stored without judging anything."""

import csv
import itertools
import json
import re
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

import pytest
from sample_runs import TASK, stored_run, verdict

from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Limits, Manifest
from kernelagent.runs.batch.result import batch_result, find_task
from kernelagent.runs.batch.scores import score
from kernelagent.runs.batch.store import create_batch, entries_for, read_batch, run_folder
from kernelagent.runs.catalog import stored_result
from kernelagent.runs.exchange import EndpointSettings, Usage
from kernelagent.runs.report.curves import standings
from kernelagent.runs.report.page import write_report
from kernelagent.runs.store import read_run
from kernelagent.schema.settings import JudgeSettings
from kernelagent.tasks.discovery import Found

OUTCOMES = {"a/1.py": ["wrong", 4.0], "a/2.py": [1.0], "a/3.py": ["wrong"], "b/1.py": [0.5]}


@pytest.fixture
def batch():
    found = [Found(name=name, task=TASK) for name in [*OUTCOMES, "b/later.py"]]
    found.append(Found(name="b/broken.py", error="=<script>"))
    manifest = Manifest(
        version="0",
        created=datetime.now(UTC),
        kind="cpu",
        settings=JudgeSettings(),
        limits=Limits(),
        tasks=entries_for(found),
    )
    with create_batch(Path("batch"), manifest, found) as store:
        for entry, outcomes in zip(manifest.tasks, OUTCOMES.values(), strict=False):
            stored_run(run_folder(store.batch, entry), *outcomes, stop="attempts")
    return read_batch(Path("batch"))


def test_every_task_counts_in_the_shares_and_only_the_correct_in_the_means(batch):
    result = batch_result(batch)
    states = ["correct", "correct", "none_correct", "correct", "not_begun", "refused"]
    assert [task.state for task in result.tasks] == states
    overall, (a, b) = result.summary.overall, result.summary.folders
    assert (overall.tasks, overall.share_correct, overall.compile) == (6, 0.5, None)
    assert overall.eager.fast_p == {"0": 3 / 6, "0.5": 2 / 6, "0.8": 2 / 6, "1": 1 / 6, "1.5": 1 / 6, "2": 1 / 6}
    assert (overall.eager.geometric_mean, overall.eager.median) == (pytest.approx(2 ** (1 / 3)), 1.0)
    assert (a.name, a.correct, a.eager.geometric_mean, a.eager.median) == ("a", 2, pytest.approx(2), 2.5)
    assert (a.usage.input_tokens, b.usage.cost_usd, overall.usage.cost_usd) == (400, 0.25, 1.25)


def test_each_baseline_has_its_own_figures():
    both, eager_only = verdict(3.0), verdict(3.0)
    both.speedup.compile = 0.9
    scored = score("all", [[both], [eager_only]], Usage())
    assert (scored.eager.fast_p["1"], scored.compile.fast_p["1"], scored.compile.fast_p["0.8"]) == (1, 0, 0.5)
    assert (scored.compile.measured, scored.compile.median) == (1, 0.9)
    assert score("all", [[None]], Usage()).eager.geometric_mean is None


def test_pass_at_k_is_the_share_of_the_subsets_of_k_samples_with_a_success():
    tasks = [[None, verdict(3.0), None, verdict(0.9)], [None] * 4, [verdict(1.2), None, None, None]]
    scored = score("all", tasks, Usage())
    for k in range(1, 5):
        subsets = [subset for samples in tasks for subset in itertools.combinations(samples, k)]
        fast = [any(each and each.speedup.eager > 1 for each in subset) for subset in subsets]
        assert scored.pass_at[k] == pytest.approx(fmean(map(any, subsets)))
        assert scored.eager.fast_p_at[k]["1"] == pytest.approx(fmean(fast))
    assert (scored.share_correct, scored.pass_at[4]) == (0.25, pytest.approx(2 / 3))


def test_the_curve_follows_each_tasks_best_so_far_and_never_counts_one_below_pytorch(batch):
    steps = standings(read_run(task.run) for task in batch_result(batch).tasks if task.run)
    assert [step.speedup for step in steps] == pytest.approx([1, 1, 4 ** (1 / 4)])
    assert [step.usage.cost_usd for step in steps] == [None, 1.0, 1.25]


def test_the_model_and_its_settings_are_in_every_form(batch):
    batch.manifest.endpoint = EndpointSettings(model="m-7", base_url="http://user:secret@host/v1", temperature=0.25)
    run = stored_run("run", 2.0, endpoint=batch.manifest.endpoint)
    texts = [stored_result(each).model_dump_json() for each in (batch, run)]
    texts += [write_report(*each).path.read_text() for each in [(batch,), (batch, Path("a.csv")), (run,)]]
    assert [("m-7" in text, "temperature" in text, "secret" in text) for text in texts] == [(True, True, False)] * 5
    assert {row["temperature"] for row in csv.DictReader(texts[3].splitlines())} == {"0.25"}


def test_the_table_has_tasks_folders_and_the_whole(batch):
    with write_report(batch, Path("summary.csv")).path.open() as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    assert [row["scope"] for row in rows.values()] == ["task"] * 6 + ["folder"] * 2 + ["overall"]
    assert [rows[name]["eager_median"] for name in ("a/1.py", "a/3.py", "a", "all")] == ["4", "", "2.5", "1"]
    assert (rows["all"]["eager_fast_1"], rows["all"]["cost_usd"]) == ("0.166667", "1.25")
    assert rows["b/broken.py"]["error"] == "'=<script>"


def test_the_page_has_the_figures_and_leads_to_every_attempt_and_escapes_text(batch):
    page = write_report(batch).path.read_text()
    assert [
        text for text in ["1.26x", "3 (50%)", "fast_1.5", "# Idea: number 2", "&lt;script"] if text not in page
    ] == []
    assert "<script" not in page
    anchors = re.findall(r' id="(.*?)"', page)
    assert sorted(anchors) == sorted(set(re.findall(r'href="#(.*?)"', page)))
    assert (sum("attempt" in anchor for anchor in anchors), page.count("<polyline")) == (5, 2)


def test_a_damaged_run_does_not_hide_the_others(batch):
    (find_task(batch, "a/2") / "run.json").write_text("{")
    first, second, *_ = batch_result(batch).tasks
    assert (first.state, second.state, "is damaged" in second.error) == ("correct", "failed", True)
    with pytest.raises(UsageError, match="fits 2 tasks"):
        find_task(batch, "1.py")


@pytest.mark.parametrize(
    ("change", "cause"), [({"format": 99}, "Upgrade"), ({"tasks": [{"number": 1, "name": "../x.py"}]}, "outside")]
)
def test_a_manifest_is_not_trusted(batch, change, cause):
    file = Path("batch/batch.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UsageError, match=cause):
        read_batch(batch.folder)
