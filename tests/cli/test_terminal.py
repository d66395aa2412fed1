"""What needs no candidate to be run: bad options, the views, and streams that fail."""

import io
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from in_process import Lent, call
from sample_runs import (
    KERNELAGENT,
    NO_CODE,
    bench,
    json_lines,
    kernelagent,
    stored_run,
    verdict,
    write_replies,
    write_task,
)

import kernelagent as package
from kernelagent.agent.options import Author, Target
from kernelagent.cli.commands import app
from kernelagent.cli.terminal import next_steps, views
from kernelagent.cli.terminal.progress import Progress
from kernelagent.cli.terminal.screen import Screen
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import SizeTiming

HOSTILE = "[red]markup[/blink] :smile: \x1b]52;c;AAAA\x07\x1b[2J\x9b1m\u202e\rover"


def test_help_imports_nothing_heavy():
    done = kernelagent("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported) == (0, True)
    assert not imported & {"torch", "openai", "pydantic", "jinja2", "rich"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("optimize triple.py", "No model is configured"),
        ("optimize absent.py --replies replies", "Cannot read absent.py"),
        ("optimize triple.py --replies absent", "no replies at absent"),
        ("optimize triple.py --replies replies --attempts 0", "--attempts"),
        ("optimize triple.py --replies replies --max-cost nan", "--max-cost"),
        ("optimize triple.py --replies replies --max-minutes inf", "--max-minutes"),
        ("optimize triple.py --replies replies --timeout -1", "--timeout"),
        ("optimize triple.py --replies replies --device tpu", "--device"),
        ("optimize triple.py --replies replies --precision low", "--precision"),
        ("optimize triple.py --replies replies --run-dir .", "not empty"),
        ("optimize triple.py --replies replies --run-dir triple.py", "is a file"),
        ("optimize triple.py --model m --extra-body {", "--extra-body"),
        ("optimize triple.py --model m --extra-body [1]", "--extra-body"),
        ("optimize triple.py --offline --replies replies", "no request to answer yet"),
        ("optimize triple.py --offline --max-cost 1", "price of the model is not known"),
        ("optimize triple.py --offline --temperature -1", "--temperature"),
        ("optimize triple.py --offline --variants -1", "--variants"),
        ("optimize triple.py --offline --templates absent", "absent"),
        ("optimize triple.py --offline --start-from triple.py", "defines no ModelNew"),
        ("optimize triple.py --offline --weights-prefix a.", "--weights FILE"),
        ("resume cpu --offline --replies absent", "There is no absent"),
        ("resume cpu --replies replies --replies replies", "one folder"),
        ("check . replies --inputs inputs.pt", "of one task"),
        ("check triple.py absent.py", "Cannot read absent.py"),
        ("resume latest", "no run 'latest'"),
        ("resume cpu --replies replies --device cuda", "C++ for the CPU"),
        ("replay cuda --device cpu", "need an NVIDIA GPU"),
        ("replay cpu --best", "no correct candidate"),
        ("show cpu ../../x", "no attempt"),
        ("report cpu -o absent/page.html", "no folder"),
    ],
)
def test_bad_usage_names_its_cause(arguments, cause):
    write_task()
    write_replies(Path("replies"), NO_CODE)
    stored_run("cpu", "wrong")
    stored_run("cuda", 2.0, on=bench("cuda"))
    status, output, errors = call(*arguments.split(), "--json")
    assert (status, output, Path("runs").exists()) == (2, "", False)
    assert cause in errors


def test_the_api_raises_what_the_command_line_reports():
    with pytest.raises(package.KernelAgentError, match="--precision"):
        package.check("task.py", "candidate.py", precision="low")


@pytest.mark.parametrize("arguments", ["show latest", "show latest 1", "show latest --json", "show latest 1 --json"])
def test_text_from_models_and_tasks_stays_text(arguments):
    stored_run("runs/one", "wrong", text=HOSTILE, task=Task(filename="[b]\x1b[1m.py", source=""))
    status, output, _ = call(*arguments.split())
    assert status == 0
    assert "[red]markup[/blink] :smile:" in output
    assert not re.search("[\x1b\x07\x9b\u202e\r]", output)


def test_show_prints_all_of_one_attempt():
    stored_run("run", "wrong", 2.0)
    output = call("show", "run", "2")[1]
    assert re.findall("=== (.*) ===", output) == ["Prompt (user)", "Reply", "Code", "Feedback (ok)"]
    assert "# Idea: number 2" in output


def test_a_slowdown_at_one_size_and_the_extra_memory_are_made_plain():
    sizes = [
        SizeTiming(size={"seq": seq}, **verdict(speedup).model_dump(include={"time_ms", "speedup", "timing"}))
        for seq, speedup in [(1, 0.5), (64, 1.0), (2048, 16.0)]
    ]
    winner = verdict(2.0).model_copy(update={"sizes": sizes, "extra_bytes": 3 << 19})
    stored_run("run", 2.0)
    Path("run/attempts/001/verdict-1.json").write_text(winner.model_dump_json())
    views.verdict(Screen(checked := io.StringIO()), winner)
    for output in (call("show", "run")[1], call("show", "run", 1)[1], checked.getvalue()):
        assert re.findall(r"seq=(\d+) .* (\S+)x over eager.*\) *(SLOWER)?", output) == [
            ("1", "0.50", "SLOWER"),
            ("64", "1.00", ""),
            ("2048", "16.00", ""),
        ]
        assert "slower than PyTorch at 1 of 3 sizes" in output and "between calls: 1.5 MiB" in output


def test_the_version_is_printed():
    assert call("--version")[:2] == (0, f"kernelagent {package.__version__}\n")


def test_runs_lists_each_run():
    assert "no runs" in call("runs")[1]
    stored_run("runs/first", "wrong", stop="attempts")
    stored_run("runs/second", 2.0)
    assert re.search(r"first .*none correct\nsecond .*2.00x over eager.*unfinished", call("runs")[1])
    assert [result["run"] for result in json_lines(call("runs", "--json")[1])] == ["runs/first", "runs/second"]


def test_report_says_where_it_wrote():
    stored_run("my run", 2.0)
    assert json.loads(call("report", "my run", "--json")[1]) == {"path": "my run/report.html"}
    assert "2.00x" in Path("my run/report.html").read_text()
    assert "kernelagent report 'my run'" in call("show", "my run")[1]


def test_doctor_fails_only_on_what_stops_the_work(evaluator, monkeypatch):
    Lent(evaluator, monkeypatch)
    status, output, _ = call("doctor", "--json")
    assert (status, json.loads(output)["ready"]) == (0, True)
    monkeypatch.setenv("KERNELAGENT_CACHE", str(write_task().resolve() / "cache"))
    status, output, _ = call("doctor")
    assert (status, "Set KERNELAGENT_CACHE" in output) == (4, True)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_live_view_shows_the_stage_the_best_and_the_cost(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with Progress(json=False) as progress:
        progress.started(stored_run("run", "wrong", 2.0))
        progress.stage("Attempt 003: waiting for the reply")
        progress.writing("003", 1234)
    drawn = terminal.getvalue()
    assert "Attempt 003: waiting for the reply" in drawn and "1,234 characters" in drawn
    assert "2 of 10 attempts | best 002, 2.00x | 200 tokens in, 20 out, $0.5000" in drawn
    assert drawn.rfind("\x1b[?25h") > drawn.rfind("\x1b[?25l")  # The cursor is back.


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_streams_that_fail_give_no_traceback(options):
    command = [*KERNELAGENT, "show", stored_run("run", 2.0).folder, *options]
    read_end, write_end = os.pipe()
    os.close(read_end)
    closed = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert (closed.returncode, closed.stderr) == (0, "")
    with Path("/dev/full").open("w") as device:
        full = subprocess.run(command, stdout=device, stderr=subprocess.PIPE, text=True)
    assert (full.returncode, len(full.stderr.splitlines()), "No space left" in full.stderr) == (4, 1, True)


def test_the_skill_names_only_commands_and_options_that_exist():
    status, text, _ = call("skill")
    lines = re.findall(r"^ +kernelagent (\w+) (.*)", text, re.MULTILINE)
    assert (status, text[:10], {verb for verb, _ in lines}) == (0, "---\nname: ", {"optimize", "check", "export"})
    for verb, arguments in lines:
        assert call(verb, *arguments.split(), "--help")[0] == 0


def test_the_reference_of_options_is_current():
    docs = Path(__file__).parents[2] / "docs"
    page = runpy.run_path(docs / "generate_options.py")["render"]()
    assert page == (docs / "options.md").read_text(), "Run python docs/generate_options.py"
    for name in [command.name for command in app.registered_commands]:
        options = set(re.findall(r"--[a-z-]+", call(name, "--help")[1])) - {"--help"}
        assert [word for word in [f"kernelagent {name}", *options] if word not in page] == []


def test_the_next_commands_repeat_the_flags_that_are_not_stored():
    run = stored_run(Path("run"), 2.0)
    run.header.endpoint = EndpointSettings(model="m", base_url="http://localhost:1/v1")
    author = Author(endpoint=EndpointSettings(base_url="http://user:secret@localhost:1/v1"))
    steps = next_steps.for_run(run, Target(device="cuda:1", unconfined=True), author)
    assert steps["search further"].endswith("run --base-url http://localhost:1/v1 --device cuda:1 --unconfined")
    assert steps["use it in your code"].endswith("_fast.py --device cuda:1 --unconfined")
