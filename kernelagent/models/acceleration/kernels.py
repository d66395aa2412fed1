"""Takes each block's winner through the checks of an export, side by side."""

from kernelagent.agent.batch.share import each_task
from kernelagent.agent.evaluators import evaluator_for
from kernelagent.agent.options import Target
from kernelagent.errors import KernelAgentError, MachineError
from kernelagent.export import writing
from kernelagent.export.libraries import built_libraries
from kernelagent.models.acceleration.trial import Kernel
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import TaskResult
from kernelagent.runs.store import read_run
from kernelagent.sandbox.evaluator import Evaluator


def checked_kernels(batch: Batch, tasks: list[TaskResult], target: Target) -> tuple[dict[str, Kernel], dict[str, str]]:
    """By task, the kernels; and for the others that have a winner, why it is left out."""
    runs = {task.task: read_run(task.run) for task in tasks if task.best and task.run}
    if not runs:
        return {}, {}

    def check(name: str, evaluator: Evaluator) -> Kernel:
        checked, _, _ = writing.check(runs[name], evaluator)
        return Kernel(checked, built_libraries(checked, confined=not target.unconfined))

    quick = batch.model_copy(deep=True)
    if quick.manifest.settings.baseline == "best":  # The workload's own time decides, so max-autotune need not run.
        quick.manifest.settings.baseline = "both"
    with evaluator_for(quick, target) as evaluator:
        outcomes = dict(each_task(evaluator, {name: run.task for name, run in runs.items()}, check))
    for outcome in outcomes.values():
        if isinstance(outcome, MachineError):
            raise outcome
    kernels = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Kernel)}
    return kernels, {name: str(error) for name, error in outcomes.items() if isinstance(error, KernelAgentError)}
