"""One device of a cluster's node: a `LocalEvaluator` that takes and gives JSON."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from kernelagent.errors import KernelAgentError, TaskError
from kernelagent.sandbox.devices.cluster.messages import Answer, Call, Failure, Member, Open
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import OnStage, Stage


class Node:
    def open(self, request: str) -> str:
        return _guarded(lambda: self._open(Open.model_validate_json(request)))

    def answer(self, request: str) -> Iterator[str]:
        call = Call.model_validate_json(request)
        stages: SimpleQueue[Stage | None] = SimpleQueue()
        with ThreadPoolExecutor(1) as thread:
            last = thread.submit(_guarded, lambda: self._run(call, stages.put))
            last.add_done_callback(lambda _: stages.put(None))
            while stage := stages.get():
                yield Answer(stage=stage).model_dump_json()
            yield last.result()

    def _open(self, request: Open) -> Answer:
        # Ray sets it to 1 for an actor that reserves no CPU, which would handicap the baselines.
        os.environ["OMP_NUM_THREADS"] = str(request.threads)
        local = LocalEvaluator(request.kind, request.settings, confined=request.confined, sharing=request.sharing)
        self._local = local
        return Answer(result=Member(machine=local.machine, capacity=local.capacity, slots=local.slots))

    def _run(self, call: Call, on_stage: OnStage) -> Answer:
        method = getattr(self._local, call.method)
        if call.method == "evaluate":
            method = partial(method, on_stage=on_stage, **call.options)
        return Answer(result=method(call.task, **call.arguments))


def _guarded(work: Callable[[], Answer]) -> str:
    try:
        answer = work()
    except KernelAgentError as error:
        answer = Answer(
            failure=Failure(cause="task" if isinstance(error, TaskError) else "machine", message=str(error))
        )
    return answer.model_dump_json()
