"""The baselines that take minutes to compile. They are left out until a candidate is to be held against them."""

from kernelagent.agent.observer import Observer
from kernelagent.errors import MachineError
from kernelagent.runs.record import Bench
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.baselines import BASELINES
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task


def autotune(evaluator: Evaluator, task: Task, settings: JudgeSettings, observer: Observer) -> Preparation | None:
    """For a task that qualifies. None if the settings leave them out."""
    if settings.baseline != "best":
        return None
    if not evaluator.prepare(task).autotuned:
        observer.stage(f"Compiling and timing max-autotune for {task.filename}, which can take minutes")
    preparation = evaluator.autotune(task)
    if preparation.refusal:
        raise MachineError(f"The task qualified before, and now it does not. {preparation.refusal}")
    for note in preparation.notes:
        observer.note(note)
    return preparation


def autotune_run(store: Store, evaluator: Evaluator, observer: Observer) -> None:
    """The run keeps their first times. Its trace is taken again if the best baseline is now of another method."""
    run = store.run
    if (preparation := autotune(evaluator, run.task, run.settings, observer)) and not run.preparation.autotuned:
        trace, method = run.bench.trace, BASELINES[preparation.best_baseline or "eager"].method
        is_current = trace is not None and trace.baseline == method.name
        store.save_bench(Bench(machine=run.machine, preparation=preparation, trace=trace if is_current else None))


def autotune_meanwhile(store: Store, evaluator: Evaluator) -> None:
    """While an endpoint writes its replies."""
    run, endpoint = store.run, store.run.header.endpoint
    if run.settings.baseline == "best" and endpoint and not endpoint.offline:
        evaluator.autotune(run.task, wait=False)
