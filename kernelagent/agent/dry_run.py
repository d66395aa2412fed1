"""Finds out what a run would send first. It is the real search, offline, in a folder that is thrown away."""

import tempfile
from pathlib import Path

from kernelagent.agent.authors import Offline
from kernelagent.agent.evaluators import open_evaluator, prepare
from kernelagent.agent.job import new_header
from kernelagent.agent.llm.endpoint.settings import resolve_offline
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Options
from kernelagent.agent.search.loop import search
from kernelagent.runs.exchange import Request
from kernelagent.runs.result import Findings, result_of
from kernelagent.runs.store import create_run
from kernelagent.schema.preparation import Preparation
from kernelagent.tasks.files import read_task


class DryRun(Findings):
    """A result with no folder. Only the candidates that the user brought are judged."""

    run: None = None
    preparation: Preparation
    requests: list[Request]
    """Those of the first round."""


def dry_run(path: Path, options: Options, observer: Observer) -> DryRun:
    task, endpoint = read_task(path), options.author.endpoint
    header = new_header(task, options.settings, resolve_offline(endpoint).settings, options.budget, options.steering)
    with (
        open_evaluator(options.target, options.settings, observer) as evaluator,
        tempfile.TemporaryDirectory() as folder,
    ):
        bench = prepare(evaluator, task, observer)
        with create_run(Path(folder), header, task, bench) as store:
            search(store, Offline(endpoint.context), evaluator, observer)
    requests = [attempt.request for attempt in store.run.pending if attempt.request]
    changes = {"run": None, "stop": None, "preparation": bench.preparation, "requests": requests}
    return DryRun.model_validate(dict(result_of(store.run)) | changes)
