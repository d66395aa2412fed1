"""Memory over many candidates, and a task with 6 GiB of input and as much output.

python benchmarks/memory.py flat [--candidates 100]
python benchmarks/memory.py large [--gib 6] [--card-gib 79]
"""

import argparse
import os
import time
from pathlib import Path

import pynvml
from workloads import extension

from kernelagent.sandbox.devices import gpus as devices
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import new_seed
from kernelagent.sandbox.isolation.confinement.watchdog import children
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task

MIB = 1 << 20
TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 0.25

def get_inputs():
    return [torch.rand({rows}, 1024)]
"""
BODIES = {
    "ok": "return ext.finish(x)",
    "wrong": "return ext.finish(x) + 1",
    "runtime_error": "return ext.finish(x)[len(x)]",
    "rejected": "return ext.finish(x.relu_())",
}


def candidate(kind: str, status: str) -> str:
    return (
        f"import torch\n{extension(kind)}class ModelNew(torch.nn.Module):\n  def forward(self, x): {BODIES[status]}\n"
    )


def family(pid: int) -> list[int]:
    return [pid, *(member for child in children(pid) for member in family(child))]


def footprint(device: str) -> str:
    """Of this process and all below it."""
    pids = family(os.getpid())
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    host = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem"))) >> 10
    files = sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids)
    return f"host {host} MiB, GPU {gpu_bytes(device, pids) // MIB} MiB, {len(pids)} processes, {files} open files"


def gpu_bytes(device: str, pids: list[int]) -> int:
    if not (gpu := devices.choose(device)):
        return 0
    pynvml.nvmlInit()
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid))
    return sum(process.usedGpuMemory for process in running if process.pid in pids)


def flat(evaluator: LocalEvaluator, options: argparse.Namespace) -> None:
    task = Task(filename="task.py", source=TASK.format(rows=1024))
    for number in range(1, options.candidates + 1):
        status = list(BODIES)[number % len(BODIES)]
        verdict = evaluator.evaluate(task, candidate(evaluator.machine.kind, status), new_seed())
        assert verdict.status == status, verdict.message
        if number in (10, options.candidates // 2, options.candidates):
            print(f"after {number}: {footprint(options.device)}", flush=True)


def large(evaluator: LocalEvaluator, options: argparse.Namespace) -> None:
    if options.card_gib:
        import torch

        # Stands in for a smaller card. This process's own context comes out of what is left.
        ballast = torch.empty(
            evaluator.machine.memory_bytes - (options.card_gib << 30), dtype=torch.uint8, device="cuda"
        )
        print(f"{ballast.nbytes / 2**30:.1f} GiB are taken away, {torch.cuda.mem_get_info()[0] / 2**30:.1f} are free")
    task = Task(filename="task.py", source=TASK.format(rows=int(options.gib * 2**18)))
    for status in ("ok", "wrong"):
        start = time.monotonic()
        verdict = evaluator.evaluate(task, candidate(evaluator.machine.kind, status), new_seed())
        assert verdict.status == status, verdict.message
        print(f"{status} in {time.monotonic() - start:.0f} s: {verdict.message} {verdict.accuracy} {verdict.notes}")
    print(
        "four times the size:",
        evaluator.prepare(Task(filename="task.py", source=TASK.format(rows=int(options.gib * 2**20)))).refusal,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["flat", "large"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--candidates", type=int, default=100)
    parser.add_argument("--gib", type=float, default=6)
    parser.add_argument("--card-gib", type=int, help="leave only this much of the GPU")
    arguments = parser.parse_args()
    with LocalEvaluator(arguments.device, JudgeSettings()) as opened:
        {"flat": flat, "large": large}[arguments.what](opened, arguments)
