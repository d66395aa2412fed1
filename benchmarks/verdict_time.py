"""Source to timed verdict: kernelagent against a fresh process with stock `load_inline`, in one run.

python benchmarks/verdict_time.py [--device cuda] [--candidates 5]

The candidates are judged as a search judges them: against every baseline, and in turns with the leader.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import epilogue_candidate, matmul_task

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import Rival, new_seed
from kernelagent.sandbox.toolchain import find_toolchain
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task

BASELINE = """
import sys, torch, task, candidate
device = sys.argv[1]
torch.set_grad_enabled(False)
reference = task.Model(*task.get_init_inputs()).to(device)
model = candidate.ModelNew(*task.get_init_inputs()).to(device)
model.load_state_dict(reference.state_dict())
for _ in range(5):
    inputs = [tensor.to(device) for tensor in task.get_inputs()]
    assert torch.allclose(model(*inputs), reference(*inputs), atol=1e-4, rtol=1e-4)
for _ in range(100):
    model(*inputs)
    if device == "cuda":
        torch.cuda.synchronize()
"""


def baseline_seconds(task: str, source: str, kind: str, folder: Path) -> float:
    (folder / "task.py").write_text(task)
    (folder / "candidate.py").write_text(source)
    tools = find_toolchain()
    assert tools.ninja is not None
    variables = {"TORCH_EXTENSIONS_DIR": str(folder / "stock"), "PATH": f"{tools.ninja.parent}:{os.environ['PATH']}"}
    variables |= {"CUDA_HOME": str(tools.cuda_home)} if tools.cuda_home else {}
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", BASELINE, kind], cwd=folder, env=os.environ | variables, check=True)
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--candidates", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KERNELAGENT_CACHE"] = f"{folder}/cache"
        start = time.monotonic()
        with LocalEvaluator(options.device, JudgeSettings(baseline="best")) as evaluator:
            kind = evaluator.machine.kind
            print(f"{evaluator.machine.name}, torch {evaluator.machine.torch}")
            print(f"once per command, starting up: {time.monotonic() - start:.1f} s")
            task = Task(filename="task.py", source=matmul_task(kind))
            evaluator.prepare(task)
            print(f"once per task, with torch.compile: ready at {time.monotonic() - start:.1f} s")
            evaluator.autotune(task)
            print(f"once per task, while the LLM thinks: max-autotune ready at {time.monotonic() - start:.1f} s")
            seconds, rival = [], None
            for number in range(options.candidates + 1):
                begun = time.monotonic()
                source = epilogue_candidate(kind, number)
                verdict = evaluator.evaluate(task, source, new_seed(), quick=True, rival=rival)
                assert verdict.status == "ok", verdict.message
                if number == 0:
                    rival = Rival(source=source, verdict=verdict)
                else:
                    seconds.append(time.monotonic() - begun)
        ours = statistics.median(seconds)
        print(f"kernelagent: {ours:.2f} s (median of {', '.join(f'{each:.2f}' for each in seconds)})", flush=True)
        stock = baseline_seconds(task.source, epilogue_candidate(kind, 0), kind, Path(folder))
        print(f"baseline: {stock:.1f} s\nratio: {stock / ours:.1f}x")


if __name__ == "__main__":
    main()
