"""Do kernelagent's figures hold outside it? Both need a GPU.

python benchmarks/baselines.py best [TASK...]   the best baseline, beside that of pytorch_best.py
python benchmarks/baselines.py strides          a winner with other strides, in the search and as an export
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import extension

from kernelagent.sandbox.devices import gpus
from kernelagent.sandbox.devices.lease import lease
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import new_seed
from kernelagent.schema.settings import JudgeSettings
from kernelagent.tasks.files import read_task

HERE = Path(__file__).parent
SAME_WORK = """
class ModelNew(Model):
    def forward(self, x):
        ext.finish(torch.empty(1, device=x.device))
        return super().forward(x)
"""
CHANNELS_LAST = """
class ModelNew(Model):
    def forward(self, x):
        return ext.finish(self.conv(x.contiguous(memory_format=torch.channels_last)))
"""


def best(paths: list[Path]) -> None:
    """Ours is the time that a verdict gives its best baseline. All that compiles has ended by then."""
    tasks, start = [read_task(path) for path in paths], time.monotonic()
    command = [sys.executable, HERE / "pytorch_best.py", *paths]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script,
        LocalEvaluator("cuda", JudgeSettings(baseline="best")) as evaluator,
        ThreadPoolExecutor() as pool,
    ):
        preparations = list(pool.map(evaluator.autotune, tasks))
        print(f"{evaluator.machine.name}: all baselines after {time.monotonic() - start:.0f} s", flush=True)
        script.stdout.readline()  # It has compiled.
        with lease(gpus.choose("cuda").uuid, threading.Event()):
            script.stdin.close()
            theirs = {each["task"]: each["ms"] for each in map(json.loads, script.stdout)}
        for path, task, preparation in zip(paths, tasks, preparations, strict=True):
            print(path.name, "ours", preparation.baselines_ms, "the script's", theirs[str(path)], flush=True)
            verdict = evaluator.evaluate(task, task.source + extension("cuda") + SAME_WORK, new_seed(), quick=True)
            assert verdict.timing, verdict.message
            name, ms = min(theirs[str(path)].items(), key=lambda each: each[1])
            ours = verdict.timing.baselines_ms[verdict.timing.baseline]
            print(f"{path.name}: ours {verdict.timing.baseline} {ours:.4f} ms, ", end="")
            print(f"the script's {name} {ms:.4f} ms: {ours / ms - 1:+.1%}", flush=True)


def strides() -> None:
    def kernelagent(*arguments: object) -> dict:
        return json.loads(
            subprocess.check_output([sys.executable, "-m", "kernelagent", *map(str, arguments), "--json"])
        )

    task = HERE / "baseline_tasks/convolution.py"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "reply.txt").write_text(f"```python\n{task.read_text()}{extension('cuda')}{CHANNELS_LAST}```\n")
        terms = ["--replies", folder / "reply.txt", "--baseline", "eager", "--run-dir", folder / "run"]
        searched = kernelagent("optimize", task, *terms)["best"]
        exported = kernelagent("export", folder / "run", "-o", folder / "fast.py")["verdict"]
    print(searched["message"], exported["message"], sep="\n")
    print(f"search {searched['time_ms']:.4f} ms, export {exported['time_ms']:.4f} ms: ", end="")
    print(f"{exported['time_ms'] / searched['time_ms'] - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", choices=["best", "strides"])
    parser.add_argument("tasks", nargs="*", type=Path, default=sorted(HERE.glob("baseline_tasks/*.py")))
    options = parser.parse_args()
    best(options.tasks) if options.question == "best" else strides()
