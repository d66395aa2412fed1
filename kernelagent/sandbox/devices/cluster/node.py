"""One device of a cluster's node: a `LocalEvaluator` that takes and gives JSON."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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
        return Answer(member=Member(machine=local.machine, capacity=local.capacity, slots=local.slots))

    def _run(self, call: Call, on_stage: OnStage) -> Answer:
        match call.method:
            case "prepare":
                return Answer(preparation=self._local.prepare(call.task))
            case "autotune":
                return Answer(preparation=self._local.autotune(call.task, wait=call.wait))
            case "evaluate":
                verdict = self._local.evaluate(call.task, call.source, call.seed, on_stage=on_stage, **call.options)
                return Answer(verdict=verdict)
            case "trace":
                return Answer(trace=self._local.trace(call.task, call.source or None))
            case "release":
                self._local.release(call.task)
                return Answer()


def _guarded(work: Callable[[], Answer]) -> str:
    try:
        answer = work()
    except KernelAgentError as error:
        answer = Answer(
            failure=Failure(cause="task" if isinstance(error, TaskError) else "machine", message=str(error))
        )
    return answer.model_dump_json()
