"""Opens the evaluator that the options ask for, and readies it for a task."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Target
from kernelagent.errors import KernelAgentError, TaskError, UsageError
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import TaskResult
from kernelagent.runs.record import Bench, Run
from kernelagent.sandbox.devices import opening
from kernelagent.sandbox.devices.gpus import list_gpus, why_unusable
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task


class Refused(TaskError):
    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def failure(task: str, error: KernelAgentError) -> TaskResult:
    """A batch shows the cause beside the task's name and state, and goes on."""
    cause = error.reason if isinstance(error, Refused) else str(error)
    return TaskResult(task=task, state="refused" if isinstance(error, TaskError) else "failed", error=cause)


@contextmanager
def open_evaluator(target: Target, settings: JudgeSettings, observer: Observer) -> Iterator[Evaluator]:
    with _open(target.device, settings, target) as evaluator:
        if target.device == "auto" and evaluator.machine.kind == "cpu":
            observer.note("No NVIDIA GPU was found, so this runs on the CPU, with inline C++ in place of CUDA.")
        yield evaluator


def evaluator_for(stored: Run | Batch, target: Target) -> AbstractContextManager[Evaluator]:
    """On the kind of device that its candidates were written for, and on its own terms."""
    if isinstance(stored, Batch):
        target.require_no_data()
    folder, kind = stored.folder, stored.manifest.kind if isinstance(stored, Batch) else stored.machine.kind
    device = kind if target.device == "auto" else target.device
    if kind == "cuda" and (device == "cpu" or not (target.ray or list_gpus())):
        advice = why_unusable() or "Run this on one."
        raise UsageError(f"The candidates of {folder} are CUDA, so they need an NVIDIA GPU. {advice}")
    if kind == "cpu" and device.startswith(("cuda", "all")):
        raise UsageError(f"The candidates of {folder} are C++ for the CPU. Leave out --device, or start a new run.")
    return _open(device, stored.header.settings, target)


def _open(device: str, settings: JudgeSettings, target: Target) -> AbstractContextManager[Evaluator]:
    return opening.open_evaluator(device, settings, confined=not target.unconfined, ray=target.ray, data=target.data)


def prepare(evaluator: Evaluator, task: Task, observer: Observer) -> Bench:
    observer.stage(f"Checking {task.filename} and timing its baselines")
    preparation = evaluator.prepare(task)
    if preparation.refusal:
        raise Refused(f"{task.filename} cannot be used. {preparation.refusal}", preparation.refusal)
    for note in preparation.notes:
        observer.note(note)
    return Bench(machine=evaluator.machine_for(task), preparation=preparation)
