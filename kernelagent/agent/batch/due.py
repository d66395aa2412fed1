"""Which tasks a resumed batch takes up. Each costs a preparation on the device, so none is taken up in vain."""

from kernelagent.agent.batch.authors import Authors
from kernelagent.agent.batch.spending import spent_total
from kernelagent.agent.options import Author
from kernelagent.agent.search.resuming import awaits_a_verdict, has_work
from kernelagent.runs.batch.record import Batch, Entry, Manifest
from kernelagent.runs.batch.result import BatchResult, TaskResult
from kernelagent.runs.batch.store import has_source
from kernelagent.runs.store import read_run


def due_entries(
    batch: Batch, now: BatchResult, terms: Manifest, author: Author, authors: Authors | None
) -> list[Entry]:
    """`terms` is the manifest as the options change it. `authors` is None for an endpoint, which is not open yet."""
    offline = author.is_offline(terms.endpoint)
    is_spent = spent_total(terms.limits, now.summary.overall.usage.cost_usd or 0, terms.seconds) is not None
    # A batch that was cut short gets on with the rest. After its end the user may have installed what was missing.
    retries = batch.manifest.stop not in (None, "waiting") and not (offline and author.replies)

    def is_due(entry: Entry, task: TaskResult) -> bool:
        if is_spent:
            return task.run is not None and not entry.refused and awaits_a_verdict(read_run(task.run))
        if entry.refused:
            return retries and has_source(batch, entry)
        if task.error or not task.run:
            return True
        if terms.dry_run:
            return False
        run, files = read_run(task.run), authors(entry.name).limit if authors else None
        steering = terms.steering_for(run.header)
        return has_work(run, terms.limits.per_task, steering, author.endpoint.model, offline=offline, files=files)

    return [entry for entry, task in zip(terms.tasks, now.tasks, strict=True) if is_due(entry, task)]
