"""Do the kinds of input refuse an honest implementation? `torch.compile` of each task is checked as a candidate.

python benchmarks/variants.py KernelBench/level1/23_Softmax.py ... [--jobs 8] [--shrink-to-gib 9]

Its own error is left out of the bounds. Nothing is timed, and the tasks run unconfined, each in a process of its own.
The outcome TF32 means that it is refused, and passes once cuDNN may not use TF32.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.harness.protocol import Job
from kernelagent.sandbox.judge.checks.checks import Checks
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.qualify.qualification import Qualification
from kernelagent.sandbox.judge.qualify.steps import Steps
from kernelagent.sandbox.judge.reference.reference import Reference, tf32
from kernelagent.sandbox.judge.refusal import Stop, Unfit
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.tasks.files import read_task

GIB = 1 << 30


class DirectExaminer(Examiner):
    """Calls the candidate in this process."""

    def __init__(self, qualification: Qualification, candidate: Callable, seed: int) -> None:
        nobody = SimpleNamespace(load=lambda *_: [], rearrange=lambda _: None, renew=lambda: None)
        super().__init__(qualification.reference, qualification.qualified, qualification.hardware, None, nobody, seed)
        self.candidate = candidate

    def call(self, inputs, like):
        if self.qualified.tight:
            self.hardware.release()
        return self.reference.run(inputs, self.reference.step.through(self.candidate))


class EveryFault(Checks):
    def __init__(self, examiner: Examiner) -> None:
        super().__init__(examiner)
        self.faults = {}

    def _check_variant(self, variant, size):
        if fault := super()._check_variant(variant, size):
            self.faults[variant] = fault


def needed_gib(source: str) -> float | None:
    """A rough bound, from the inputs, the weights and the largest output. None if it does not run on meta tensors."""

    def size(value: object) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))

    names, outputs = {"__name__": "task"}, [0]
    try:
        with torch.device("meta"), torch.no_grad():
            exec(source, names)
            model, inputs = names["Model"](*names["get_init_inputs"]()).eval(), names["get_inputs"]()
            for module in model.modules():
                module.register_forward_hook(lambda _, __, output: outputs.append(size(output)))
            if not any(isinstance(module, torch.nn.RNNBase) for module in model.modules()):  # Slow on this device.
                model(*inputs)
    except (RuntimeError, TypeError):
        return None
    return 1.5 + (7 * size(inputs) + 9 * max(outputs) + 6 * size(list(model.parameters()))) / GIB


def shrunk(task: Task, most_gib: float) -> tuple[Task, str]:
    """By halving its `batch_size`."""
    names = {"__name__": "task"}
    with torch.device("meta"):
        exec(task.source, names)
    source, batch, remark = task.source, names.get("batch_size", 1), ""
    while (needed_gib(source) or 0) > most_gib and batch >= 4:
        batch //= 2
        if needed_gib(smaller := f"{task.source}\nbatch_size = {batch}\n") is None:
            break
        source, remark = smaller, f" at batch_size={batch}"
    return task.model_copy(update={"source": source}), remark


def faults_of(qualification: Qualification, candidate: Callable, seed: int) -> dict[str, str]:
    checks = EveryFault(DirectExaminer(qualification, candidate, seed))
    try:
        checks.run()
    except Stop as stop:
        checks.faults["weights"] = stop.outcome.verdict.message
    return checks.faults


def examine(task: Task, options: argparse.Namespace) -> str:
    job = Job(task=task, settings=JudgeSettings(dtype=options.dtype, precision=options.precision), kind=options.device)
    device = hardware.start(job)
    reference = Reference(job, device.device)
    qualification = Qualification(reference, device, Steps(device, {}, lambda _: None))
    try:
        facts = qualification.run(cautious=False).preparation
    except Unfit as error:
        return f"UNFIT {error}"
    device.release()
    reference.reseed(options.seed)
    compiled = torch.compile(reference.model, dynamic=False)

    def without_tf32(*arguments: object) -> object:
        with tf32(False):
            return compiled(*arguments)

    found = faults_of(qualification, compiled, options.seed)
    outcome = "REFUSED" if found else "ok"
    if found and options.device == "cuda" and not faults_of(qualification, without_tf32, options.seed):
        outcome = "TF32"
    weights = [kind for kind, names in reference.scales.admitted.items() if names]
    told = [f"{len(facts.variants)} variants", *weights, f"truth {reference.truth_name}"] + [
        "TF32"
    ] * reference.uses_tf32
    faults = [f"{name}: {fault}" for name, fault in found.items()]
    return " | ".join([f"{outcome} ({', '.join(told)})", *faults, *facts.notes])


def child(options: argparse.Namespace) -> None:
    """Says how much memory it needs, and waits for it."""
    task, remark = read_task(options.tasks[0]), ""
    if options.shrink_to_gib:
        task, remark = shrunk(task, options.shrink_to_gib)
    print(needed_gib(task.source) or 8, flush=True)
    sys.stdin.read()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print(f"{examine(task, options)}{remark and ' |'}{remark}", flush=True)


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._free, self._room = options, options.memory_gib, threading.Condition()

    def run(self, path: Path) -> str:
        options = self._options
        passed_on = {name: vars(options)[name] for name in ("device", "dtype", "precision", "seed", "shrink_to_gib")}
        command = [sys.executable, __file__, "--child", str(path)]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in passed_on.items() if value is not None]
        variables = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, env=variables, stderr=log, **pipes) as process,
        ):
            needed = min(float(process.stdout.readline() or 0), options.memory_gib)
            with self._room:
                self._room.wait_for(lambda: self._free >= needed - 1e-6)
                self._free -= needed
            start = time.monotonic()
            try:
                lines = process.communicate(timeout=options.limit)[0].splitlines()
                log.seek(0)
                outcome = f"FAILED {' '.join(log.read().split())[-600:]}" if process.returncode else lines[-1]
            except subprocess.TimeoutExpired:
                process.kill()
                outcome = "TIMEOUT"
        with self._room:
            self._free += needed
            self._room.notify_all()
        print(f"{path.parent.name}/{path.stem} [{time.monotonic() - start:.0f} s]: {outcome}", flush=True)
        return outcome.split()[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"])
    parser.add_argument("--precision", choices=["strict", "reduced"], default="strict")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--memory-gib", type=float, default=72, help="what the tasks under way may need together")
    parser.add_argument("--shrink-to-gib", type=float, help="halve a task's batch_size until it needs no more")
    parser.add_argument("--limit", type=float, default=150, help="seconds for one task")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        child(options)
        return 0
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(Runner(options).run, options.tasks))
    print(", ".join(f"{outcomes.count(word)} {word}" for word in sorted(set(outcomes))))
    return not set(outcomes) <= {"ok", "TF32"}


if __name__ == "__main__":
    sys.exit(main())
