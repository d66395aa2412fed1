"""A tiny task, candidates for it that share one build, and stored runs made without judging anything."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

from kernelagent.runs.exchange import Message, Reply, Request, Usage
from kernelagent.runs.record import Bench, Budget, Header, Plan
from kernelagent.runs.store import create_run, read_run
from kernelagent.schema.preparation import Machine, Preparation, Value
from kernelagent.schema.profile import Floor, Profile, Rates, Trace
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Speedup, Timing, Verdict
from kernelagent.tasks.discovery import Found

TASK = Task(
    filename="triple.py",
    source="""\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return 3 * x


def get_inputs():
    return [torch.randn(64, 64)]


def get_init_inputs():
    return []
""",
)
KERNELAGENT = [sys.executable, "-m", "kernelagent"]
QUICK = ["--device", "cpu", "--baseline", "eager"]


def candidate(factor=3, before="pass"):
    return f"""\
import time

import torch
from torch.utils.cpp_extension import load_inline

source = "torch::Tensor scale(torch::Tensor x, double factor) {{ return x * factor; }}"
extension = load_inline(name="scale", cpp_sources=source, functions=["scale"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        {before}
        return extension.scale(x, {factor})
"""


class Watched:
    """The real evaluator, with a record of its calls. `tamper` may give a source or a verdict to use instead."""

    def __init__(self, evaluator, tamper=lambda source, sanitize: source, *, tracing=False):
        self.evaluator, self.tamper, self.tracing, self.calls, self.traced = evaluator, tamper, tracing, [], []
        self.quick = []

    def __getattr__(self, name):
        return getattr(self.evaluator, name)

    def evaluate(self, task, source, seed, *, sanitize=False, **rest):
        self.calls.append((source, sanitize, seed))
        self.quick.append(rest.get("quick", False))
        instead = self.tamper(source, sanitize)
        if isinstance(instead, Verdict):
            return instead
        return self.evaluator.evaluate(task, instead, seed, sanitize=sanitize, **rest | {"quick": True})

    def trace(self, task, source=None):
        """Each takes a process of its own, so only a test that looks at them has real ones."""
        self.traced.append(source)
        return self.evaluator.trace(task, source) if self.tracing else Trace()


def fenced(code):
    return f"Here it is.\n\n```python\n{code}```\n"


GOOD = candidate()
SLOW = candidate(before="time.sleep(0.02)")
WRONG = candidate(factor=4)
NO_CODE = "I would rather not."


def write_task(folder=Path()):
    (folder / TASK.filename).write_text(TASK.source)
    return folder / TASK.filename


def copies_of_the_task(count):
    """For a batch. Every test gives them the same names, so that each is prepared once."""
    names = [TASK.filename, *(f"{number}_{TASK.filename}" for number in range(2, count + 1))]
    return [Found(name=f"tasks/{name}", task=TASK.model_copy(update={"filename": name})) for name in names]


def write_replies(folder, *texts):
    folder.mkdir()
    for number, text in enumerate(texts, 1):
        (folder / f"{number}.txt").write_text(text)
    return folder


def kernelagent(*arguments, **options):
    """The real command, in a process of its own."""
    command = [*KERNELAGENT, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def header(task=TASK, **changes):
    fields = {"version": "0", "created": datetime.now(UTC), "task": task.filename, "helpers": list(task.helpers)}
    return Header(**fields | {"settings": JudgeSettings(baseline="eager"), "budget": Budget()} | changes)


def bench(kind="cpu", **learnt):
    gpu = {"capability": "9.0", "cuda": "13.0"} if kind == "cuda" else {}
    machine = Machine(kind=kind, name="Sample", memory_bytes=80 << 30, cores=4, torch="2", python="3", **gpu)
    inputs = [Value(name="inputs[0]", dtype="float32", shape=[64, 64], strides=[64, 1])]
    return Bench(
        machine=machine, preparation=Preparation(**{"baselines_ms": {"eager": 2.0}, "inputs": inputs} | learnt)
    )


def with_floor(kind="cuda"):
    """Of 0.5 ms, which is a speed-up of 4."""
    floor = Floor(bytes=1, flops=0, memory_ms=0.5, compute_ms=0, call_ms=0)
    rates = Rates(bytes_per_second=1, flops={"float32": 1}, call_ms=0, cache_bytes=1)
    return bench(kind, profile=Profile(operators=[], calls=1, busy_ms=2, floor=floor, rates=rates))


def verdict(outcome, message="the message", spread=0.02):
    """`outcome` is a speed-up or a status."""
    if isinstance(outcome, str):
        return Verdict(status=outcome, message=message)
    low, high = outcome - spread, outcome + spread
    timing = Timing(baseline="eager", speedup=outcome, low=low, high=high, baselines_ms={"eager": 2.0}, rounds=20)
    return Verdict(status="ok", message=message, time_ms=2 / outcome, speedup=Speedup(eager=outcome), timing=timing)


def add_attempt(store, outcome, *, goal="first", parent=None, text="the message", code=None):
    number = len(store.run.attempts) + 1
    plan = Plan(number=number, round=number, goal=goal, parent=parent)
    attempt = store.save_request(
        plan, Request(id=plan.id, number=number, messages=[Message(role="user", content=text)])
    )
    code = code or f"# Idea: number {number}\n# {text}\nnumber = {number}\n"
    store.save_reply(attempt, Reply(text=code, usage=Usage(input_tokens=100, output_tokens=10, cost_usd=0.25)))
    if outcome != "no_code":
        store.save_code(attempt, code)
    store.save_verdict(attempt, verdict(outcome, text))
    return attempt


def stored_run(folder, *outcomes, task=TASK, on=None, text="the message", **changes):
    with create_run(Path(folder), header(task, **changes), task, on or bench()) as store:
        for outcome in outcomes:
            previous = store.run.attempts[-1].id if store.run.attempts else None
            add_attempt(store, outcome, goal="improve" if previous else "first", parent=previous, text=text)
    return read_run(Path(folder))
