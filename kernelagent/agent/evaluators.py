"""Opens the evaluator that the options ask for, and readies it for a task."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Target
from kernelagent.errors import TaskError, UsageError
from kernelagent.runs.record import Bench, Run
from kernelagent.sandbox.devices import list_gpus
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.sandbox.local import LocalEvaluator
from kernelagent.sandbox.settings import JudgeSettings
from kernelagent.tasks.task import Task


@contextmanager
def open_evaluator(target: Target, settings: JudgeSettings, observer: Observer) -> Iterator[Evaluator]:
    with LocalEvaluator(target.device, settings, confined=not target.unconfined) as evaluator:
        if target.device == "auto" and evaluator.machine.kind == "cpu":
            observer.note("No NVIDIA GPU was found, so this runs on the CPU, with inline C++ in place of CUDA.")
        yield evaluator


def evaluator_for(run: Run, target: Target) -> LocalEvaluator:
    """On the kind of device that the run's candidates were written for, and on the run's terms."""
    kind = run.machine.kind
    device = kind if target.device == "auto" else target.device
    if kind == "cuda" and (device == "cpu" or not list_gpus()):
        raise UsageError(f"The candidates of {run.folder} are CUDA, so they need an NVIDIA GPU. Run this on one.")
    if kind == "cpu" and device.startswith("cuda"):
        raise UsageError(f"The candidates of {run.folder} are C++ for the CPU. Leave out --device, or start a new run.")
    return LocalEvaluator(device, run.settings, confined=not target.unconfined)


def prepare(evaluator: Evaluator, task: Task, observer: Observer) -> Bench:
    observer.stage(f"Checking {task.filename} and timing its baselines")
    preparation = evaluator.prepare(task)
    if preparation.refusal:
        raise TaskError(f"{task.filename} cannot be used. {preparation.refusal}")
    for note in preparation.notes:
        observer.note(note)
    return Bench(machine=evaluator.machine, preparation=preparation)
