"""Keeps the offline requests of a batch in step with those of a task that is resumed on its own."""

from contextlib import suppress
from pathlib import Path

from kernelagent.agent.batch.spending import spent_total
from kernelagent.agent.llm.offline.requests import REQUESTS, write_requests
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Batch, BatchStop
from kernelagent.runs.batch.result import BatchResult, batch_result
from kernelagent.runs.batch.store import is_batch, open_batch
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Run
from kernelagent.runs.store import read_run


def spent(batch: Batch, result: BatchResult) -> BatchStop | None:
    return spent_total(batch.manifest.limits, result.summary.overall.usage.cost_usd or 0, batch.manifest.seconds)


def write_batch_requests(batch: Batch, result: BatchResult) -> None:
    folders = [task.run for task in result.tasks if task.run]
    write_requests(batch.folder, [] if spent(batch, result) else map(read_run, folders), batch.manifest.endpoint)
    for run in (read_run(folder) for folder in folders if Path(folder, REQUESTS).exists()):
        write_requests(run.folder, [run], run.header.endpoint)


def write_run_requests(run: Run, settings: EndpointSettings | None) -> None:
    write_requests(run.folder, [run], settings)
    tasks = run.folder.resolve().parent
    if tasks.name == "tasks" and is_batch(tasks.parent):
        # Whoever is working on the batch writes its requests at the end.
        with suppress(UsageError), open_batch(tasks.parent) as store:
            write_batch_requests(store.batch, batch_result(store.batch))
