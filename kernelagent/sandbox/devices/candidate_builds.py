"""The extensions of one candidate, built off the device's lease and handed to its workers."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.request import BuildFailure, BuildRequest, Built, Method
from kernelagent.sandbox.harness.protocol import Assignment, Job, NeedsBuild
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed
from kernelagent.sandbox.isolation.processes.warm import Warm

MAX_BUILDS = 32
_PROBE_SECONDS = 10
T = TypeVar("T")
R = TypeVar("R")


def side_by_side(work: Callable[[T], R], items: list[T]) -> list[R]:
    pool = ThreadPoolExecutor(len(items))
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False)  # An interrupt must not wait for a compiler.


class CandidateBuilds:
    def __init__(self, builder: Builder, job: Job, source: str, *, stock: bool) -> None:
        self._builder, self._job, self._source, self._stock = builder, job, source, stock
        self.requests: list[BuildRequest] = []
        self._results: dict[str, Built | BuildFailure] = {}

    @property
    def method(self) -> Method | None:
        methods = {result.method for result in self._results.values() if isinstance(result, Built)}
        return max(methods, key=lambda method: method == "stock", default=None)

    def probe(self, warm: Warm, policy: Policy) -> None:
        with warm.spawn("kernelagent.sandbox.worker.build_probe:serve", policy) as probe:
            requests = {}
            # Whatever stopped the probe will stop the worker too, which says why.
            with suppress(ChannelClosed, TimeoutError):
                probe.channel.send(Assignment(job=self._job, source=self._source))
                requests = probe.channel.receive(NeedsBuild, min(_PROBE_SECONDS, self._job.settings.timeout)).requests
        self.add(requests)

    def add(self, requests: dict[str, BuildRequest]) -> bool:
        """Builds those that are new. False if none is, or if the candidate never stops asking."""
        new = {key: request for key, request in requests.items() if key not in self._results}
        if not new or len(self._results) + len(new) > MAX_BUILDS:
            return False
        results = side_by_side(partial(self._builder.build, stock=self._stock), list(new.values()))
        self._results |= zip(new, results, strict=True)
        self.requests += new.values()
        return True

    def assignment(self, scratch: Path) -> Assignment:
        """With the libraries copied in, since a worker may not read other candidates' builds."""
        builds = dict(self._results)
        for number, (key, built) in enumerate(self._results.items()):
            if isinstance(built, Built):
                library = shutil.copyfile(built.library, scratch / f"extension{number}.so")
                builds[key] = built.model_copy(update={"library": library})
        return Assignment(job=self._job, source=self._source, builds=builds)
