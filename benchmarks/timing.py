"""Is the clock fair? A candidate that does the reference's work should measure 1.0x, alone and beside a rival.

python benchmarks/timing.py [--device cuda] [--runs 10] [--only short]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import matmul_task, same_work_candidate

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import new_seed
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task

SHORT_TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 0.25

def get_inputs():
    return [torch.rand(1536, 4096)]
"""
DO_BENCH = """
import torch, triton.testing, task
torch.set_grad_enabled(False)
with torch.device("cuda"):
    model, inputs = task.Model(), task.get_inputs()
print(triton.testing.do_bench(lambda: model(*inputs), return_mode="median"))
"""


def measure(evaluator: LocalEvaluator, tasks: dict[str, str], runs: int, label: str) -> dict[str, float]:
    milliseconds = {}
    for name, source in tasks.items():
        task, candidate = Task(filename="task.py", source=source), same_work_candidate(evaluator.machine.kind, source)
        verdicts = [evaluator.evaluate(task, candidate, new_seed()) for _ in range(runs)]
        assert all(verdict.status == "ok" for verdict in verdicts), [verdict.message for verdict in verdicts]
        ratios = [verdict.speedup.eager or 0 for verdict in verdicts]
        milliseconds[name] = statistics.median(verdict.time_ms or 0 for verdict in verdicts)
        worst = max(abs(ratio - 1) for ratio in ratios)
        listed = " ".join(f"{ratio:.3f}" for ratio in ratios)
        print(f"{name} task ({milliseconds[name]:.4g} ms), {label}: off by {worst:.1%} at worst ({listed})", flush=True)
        intervals = (f"{each.timing.high - each.timing.low:.1%} in {each.timing.rounds}" for each in verdicts)
        print(f"    the interval's width, in so many rounds: {', '.join(intervals)}", flush=True)
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--only", choices=["long", "short"], help="Measure one of the two tasks.")
    options = parser.parse_args()
    with (
        LocalEvaluator(options.device, JudgeSettings(baseline="eager")) as evaluator,
        tempfile.TemporaryDirectory() as at,
    ):
        kind = evaluator.machine.kind
        tasks = {"long": matmul_task(kind), "short": SHORT_TASK}
        Path(at, "task.py").write_text(tasks["long"])
        Path(at, "candidate.py").write_text(same_work_candidate(kind, tasks["long"]))
        tasks = {name: source for name, source in tasks.items() if options.only in (None, name)}
        ours = measure(evaluator, tasks, options.runs, "alone").get("long")
        if kind == "cuda" and ours:
            theirs = float(subprocess.check_output([sys.executable, "-c", DO_BENCH], cwd=at))
            print(f"long task: {ours:.4g} ms, do_bench {theirs:.4g} ms, {ours / theirs - 1:+.1%}")
        command = [sys.executable, "-m", "kernelagent", "check", "task.py", *["candidate.py"] * (6 * options.runs)]
        command += ["--device", options.device, "--baseline", "eager", "--json"]
        with subprocess.Popen(command, cwd=at, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as rival:
            assert rival.stdout is not None
            assert json.loads(rival.stdout.readline())["status"] == "ok"
            measure(evaluator, tasks, options.runs, "beside a second process")
            assert rival.poll() is None, "the second process ended too soon"
            rival.terminate()
            print(f"the second process got {len(rival.stdout.readlines())} verdicts meanwhile")


if __name__ == "__main__":
    main()
