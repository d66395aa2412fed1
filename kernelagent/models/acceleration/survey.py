"""Before any kernel: which of PyTorch's settings is the fastest, and in which blocks does that spend its time?"""

import secrets

from kernelagent.agent.observer import Observer
from kernelagent.errors import TaskError
from kernelagent.models.acceleration.runners import Failed, Runners, Way
from kernelagent.models.workload import messages as m
from kernelagent.schema.settings import Precision
from kernelagent.schema.task import Task
from kernelagent.schema.workload import Survey
from kernelagent.tasks.discovery import Found

_MOST_BLOCKS = 12


def survey(
    workload: m.Workload, runners: Runners, device: str, precision: Precision, observer: Observer
) -> tuple[Survey, list[Found]]:
    try:
        observer.stage(f"Timing it as: {'; '.join(setting.name for setting in workload.settings)}")
        plain, *others = measured = runners.measure([Way(setting) for setting in workload.settings])
        if plain.error:
            raise Failed(f"Kernels run confined, without a network or secrets, and there it fails. {plain.error}")
        settings, baseline = [runner.timed for runner in measured], min(measured, key=lambda runner: runner.ms)
        observer.stage(f"Profiling {baseline.way.setting.name}, and capturing the blocks")
        with runners.lease():
            busy_ms = runners.hold([baseline.way])[0].ask(m.Profile(), m.Profiled).busy_ms
        (runner,) = runners.hold([Way(baseline.way.setting, pretend=True)])
        with runners.lease():
            busy = runners.busy_notes()
            request = m.FindBlocks(
                time_ms=baseline.ms, busy_ms=busy_ms or baseline.ms, precision=precision, shared_device=bool(busy)
            )
            found = runner.ask(request, m.Blocks)
            runner.ask(m.Record(file=runners.folder / "outputs.pt"), m.Done)  # There must be something to compare.
    except Failed as failure:
        raise TaskError(f"{workload.file.name} cannot be used. {failure}") from None
    blocks = found.blocks[:_MOST_BLOCKS]
    notes = [
        f"{each.way.setting.name} is left out. {each.error.splitlines()[-1]:.300}" for each in others if each.error
    ]
    result = Survey(
        workload=workload.file.name,
        id=secrets.token_hex(16),
        device=device,
        settings=settings,
        baseline=baseline.timed,
        blocks=blocks,
        notes=notes + found.notes + busy,
    )
    tasks = [Task(filename=block.task, source=found.sources[block.task]) for block in blocks]
    return result, [Found(name=x.task, task=task, time_ms=x.time_ms) for x, task in zip(blocks, tasks, strict=True)]
