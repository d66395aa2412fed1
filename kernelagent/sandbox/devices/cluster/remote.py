"""The devices of a Ray cluster, each as an `Evaluator`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Unpack

from kernelagent.errors import UsageError
from kernelagent.sandbox.devices.cluster.connection import Connection
from kernelagent.sandbox.devices.cluster.messages import Call, Member, Open
from kernelagent.sandbox.evaluator import OnStage, Options, Rival
from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.profile import Trace
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict
from kernelagent.tasks.files import MAX_SOURCE_BYTES


class RemoteEvaluator:
    devices = 1

    def __init__(self, connection: Connection, index: int, member: Member) -> None:
        self._connection, self._call = connection, partial(Call, member=index)
        self.machine, self.capacity, self.slots = member.machine, member.capacity, member.slots

    def prepare(self, task: Task) -> Preparation:
        return Preparation.model_validate(self._connection.call(self._call(method="prepare", task=task)))

    def autotune(self, task: Task, *, wait: bool = True) -> Preparation:
        call = self._call(method="autotune", task=task, arguments={"wait": wait})
        return Preparation.model_validate(self._connection.call(call))

    def machine_for(self, task: Task) -> Machine:
        return self.machine

    def evaluate(
        self, task: Task, source: str, seed: int, *, on_stage: OnStage | None = None, **options: Unpack[Options]
    ) -> Verdict:
        if rival := options.get("rival"):
            options["rival"] = Rival(source=_sendable(rival.source), verdict=rival.verdict)
        arguments = {"source": _sendable(source), "seed": seed}
        call = self._call(method="evaluate", task=task, arguments=arguments, options=options)
        return Verdict.model_validate(self._connection.call(call, on_stage))

    def trace(self, task: Task, source: str | None = None) -> Trace:
        call = self._call(method="trace", task=task, arguments={"source": source and _sendable(source)})
        return Trace.model_validate(self._connection.call(call))

    def release(self, task: Task) -> None:
        self._connection.call(self._call(method="release", task=task))

    def close(self) -> None:
        """Closes the connection that all of the cluster's evaluators share."""
        self._connection.close()


def _sendable(source: str) -> str:
    """Fit for a message, and still too long for the node if it was too long."""
    return source[: MAX_SOURCE_BYTES + 1].encode(errors="replace").decode()


@contextmanager
def join_cluster(
    address: str, device: str, settings: JudgeSettings, *, confined: bool
) -> Iterator[list[RemoteEvaluator]]:
    if device not in ("auto", "cpu", "cuda", "all"):
        raise UsageError(f"With --ray, --device takes auto, cpu, cuda or all, not {device!r}: Ray assigns the GPUs.")
    with closing(Connection(address)) as connection:
        members = connection.join(Open(address=connection.address, device=device, settings=settings, confined=confined))
        yield [RemoteEvaluator(connection, index, member) for index, member in enumerate(members)]
