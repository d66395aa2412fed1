"""Before a reply is paid for, a kernel that is known to be good goes through the build and the judge."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from kernelagent.agent.observer import Observer
from kernelagent.agent.search.threads import thread_pool
from kernelagent.errors import MachineError
from kernelagent.sandbox.devices import known_good
from kernelagent.sandbox.evaluator import Evaluator, new_seed
from kernelagent.sandbox.languages import languages_for
from kernelagent.schema.task import Task

_COMPILERS = {
    "cpu": "Set CXX to a g++ that has OpenMP and suits this torch.",
    "cuda": "Set CUDA_HOME to a toolkit that suits this torch and this GPU, and CXX and CC to a GCC that it supports.",
}
_DEVICES = {
    "cpu": "Check the free memory, and that TMPDIR is a folder with free space from which programs may run.",
    "cuda": "Check with nvidia-smi that the GPU has free memory, and that its driver suits torch's and nvcc's CUDA.",
}


def try_known_good(evaluator: Evaluator, observer: Observer, language: str | None = None) -> None:
    """Raises `MachineError`, with the cause and the remedy, unless the kernel is judged `ok`."""
    with guarding(evaluator, observer, language):
        pass


@contextmanager
def guarding(evaluator: Evaluator, observer: Observer, language: str | None = None) -> Iterator[None]:
    """The same, beside the block that prepares a task; or after it, where a build would disturb its clock."""
    # A pool gives each new task to its least loaded device, so as many tasks as devices reach them all.
    tasks = [known_good.task(number) for number in range(evaluator.devices)]
    with thread_pool(len(tasks)) as pool:
        begin = partial(pool.map, partial(_try, evaluator, language), tasks)
        early = begin() if evaluator.slots > evaluator.devices else None
        yield
        observer.stage("Trying a kernel that is known to be good")
        list(early or begin())
    for task in tasks:
        evaluator.release(task)


def _try(evaluator: Evaluator, language: str | None, task: Task) -> None:
    kind = evaluator.machine.kind
    if refusal := evaluator.prepare(task).refusal:
        raise _unfit(refusal, _DEVICES[kind])
    for each in languages_for(kind, language):
        verdict = evaluator.evaluate(task, known_good.candidate(kind, each.name), new_seed(), quick=True)
        if verdict.status != "ok":
            remedies = _COMPILERS if verdict.status == "build_error" else _DEVICES
            raise _unfit(f"{verdict.status}: {verdict.message}", remedies[kind])


def _unfit(cause: str, remedy: str) -> MachineError:
    return MachineError(f"A kernel that is known to be good fails here, so every candidate would.\n{cause}\n{remedy}")
