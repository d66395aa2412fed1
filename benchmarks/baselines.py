"""Do kernelagent's figures hold outside it? Both need a GPU.

python benchmarks/baselines.py best [TASK...]   the best baseline, beside that of pytorch_best.py
python benchmarks/baselines.py strides          a winner with other strides, in the search and as an export
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import extension

from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.schema.settings import JudgeSettings
from kernelagent.tasks.files import read_task

HERE = Path(__file__).parent
CHANNELS_LAST = """
class ModelNew(Model):
    def forward(self, x):
        return ext.finish(self.conv(x.contiguous(memory_format=torch.channels_last)))
"""


def best(paths: list[Path]) -> None:
    tasks, start = [read_task(path) for path in paths], time.monotonic()
    with LocalEvaluator("cuda", JudgeSettings(baseline="best")) as evaluator, ThreadPoolExecutor() as pool:
        list(pool.map(evaluator.prepare, tasks))
        print(f"{evaluator.machine.name}: quick baselines after {time.monotonic() - start:.0f} s", flush=True)
        ours = list(pool.map(evaluator.autotune, tasks))
        print(f"all baselines after {time.monotonic() - start:.0f} s", flush=True)
    for path, preparation in zip(paths, ours, strict=True):
        print(path.name, preparation.baselines_ms, *preparation.notes, flush=True)
    lines = subprocess.check_output([sys.executable, HERE / "pytorch_best.py", *paths], text=True).splitlines()
    theirs = {each["task"]: each["ms"] for each in map(json.loads, lines)}
    for path, preparation in zip(paths, ours, strict=True):
        name, ms = min(theirs[str(path)].items(), key=lambda each: each[1])
        print(f"{path.name}: ours {preparation.best_baseline} {preparation.best_ms:.4f} ms, ", end="")
        print(f"the script's {name} {ms:.4f} ms: {preparation.best_ms / ms - 1:+.1%}")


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
