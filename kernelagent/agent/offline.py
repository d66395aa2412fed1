"""Keeps the files of offline requests in step with what a run or a batch waits for."""

from contextlib import suppress

from kernelagent.agent.llm.offline.requests import REQUESTS, write_requests
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.batch.store import is_batch, open_batch
from kernelagent.runs.record import Run
from kernelagent.runs.store import read_run


def update_requests(stored: Run | Batch) -> None:
    """A task of a batch may be resumed on its own, and then both have the requests."""
    if isinstance(stored, Run):
        write_requests(stored.folder, [stored], stored.header.endpoint)
        tasks = stored.folder.resolve().parent
        if tasks.name == "tasks" and is_batch(tasks.parent):
            # Whoever is working on the batch writes its requests at the end.
            with suppress(UsageError), open_batch(tasks.parent) as store:
                update_requests(store.batch)
        return
    result, manifest = batch_result(stored), stored.manifest
    folders = [task.run for task in result.tasks if task.run]
    is_spent = manifest.limits.spent(result.cost, manifest.seconds)
    write_requests(stored.folder, [] if is_spent else map(read_run, folders), manifest.endpoint)
    for run in (read_run(folder) for folder in folders if (folder / REQUESTS).exists()):
        write_requests(run.folder, [run], run.header.endpoint)
