"""Do exported winners pass KernelBench's own evaluator, and at what speed-up? It runs them outside the sandbox.

    kernelagent export BATCH --format plain -o winners
    python benchmarks/kernelbench_eval.py CHECKOUT winners/level_2_problem_63_sample_0_kernel.py ...

CHECKOUT is a clone of ScalingIntelligence/KernelBench. All files are built at once, and then evaluated one at a time,
each in a fresh process, with the trials of its `eval_from_generations.py`.
"""

import argparse
import importlib.util
import multiprocessing
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from unittest.mock import Mock

from kernelagent.sandbox.devices import gpus as devices
from kernelagent.sandbox.devices.lease import lease
from kernelagent.tasks.kernelbench import pair


def evaluator_of(checkout: Path) -> ModuleType:
    sys.path.insert(0, str(checkout / "src"))
    if importlib.util.find_spec("litellm") is None:  # Its package imports this, but only generation uses it.
        sys.modules["litellm"] = Mock()
    return importlib.import_module("kernelbench.eval")


def build(checkout: Path, candidate: Path, folder: str) -> None:
    evaluator_of(checkout).build_compile_cache(candidate.read_text(), build_dir=f"{folder}/{candidate.stem}")


def task_of(checkout: Path, candidate: Path) -> Path:
    paired = pair([str(task) for task in checkout.glob("KernelBench/level*/*.py")], [candidate])
    return next(Path(task) for task, files in paired.items() if files)


def evaluate(checkout: Path, candidate: Path, folder: str) -> str:
    evaluator = evaluator_of(checkout)
    with lease(devices.choose("cuda").uuid, threading.Event()):
        result = evaluator.eval_kernel_against_ref(
            task_of(checkout, candidate).read_text(),
            candidate.read_text(),
            num_correct_trials=5,
            num_perf_trials=100,
            measure_performance=True,
            build_dir=f"{folder}/{candidate.stem}",
        )
    if not (result and result.correctness):
        return f"fails: {result and result.metadata}"
    return (
        f"passes: {result.runtime:.3g} ms against {result.ref_runtime:.3g}, {result.ref_runtime / result.runtime:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("candidates", type=Path, nargs="+")
    options = parser.parse_args()
    if not devices.list_gpus():
        parser.error("KernelBench's evaluator needs an NVIDIA GPU, and none was found.")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(mp_context=spawn, max_tasks_per_child=1) as pool:
        for built in [pool.submit(build, options.checkout, each, folder) for each in options.candidates]:
            built.result()
        for each in options.candidates:
            print(each.name, pool.submit(evaluate, options.checkout, each, folder).result(), flush=True)


if __name__ == "__main__":
    main()
