"""What does a run's export cost beside the bare candidate, and does its check find the search's speed-up?

    python benchmarks/export.py RUN [-o fast.py]

It runs the task and the candidate outside the sandbox, as a user does, so give it only a run of your own.
"""

import argparse
import importlib
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

from kernelagent.agent.evaluators import evaluator_for
from kernelagent.agent.options import Target
from kernelagent.export.writing import export
from kernelagent.runs.catalog import find_run
from kernelagent.runs.store import read_run
from kernelagent.sandbox.devices import gpus
from kernelagent.sandbox.devices.lease import lease

MOST_REPLAY_RATIO, MOST_ADDED_US, MOST_DISAGREEMENT = 1.03, 10, 0.10
ROUNDS = 500


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("-o", "--output", type=Path, help="where to put the export, once it has been measured")
    options = parser.parse_args()
    run = read_run(find_run(options.run))
    with tempfile.TemporaryDirectory() as folder:
        exported = export(run, Path(folder, "measured.py"), open_evaluator=lambda: evaluator_for(run, Target()))
        searched, checked = run.attempt(exported.attempt).result.speedup.best, exported.verdict.speedup.best
        print(f"{run.task.filename}, attempt {exported.attempt}, on {run.machine.name}", *exported.warnings, sep="\n")
        print(f"speedup.best: {searched:.3f}x in the search, {checked:.3f}x in the export's check", flush=True)
        holds = [abs(checked / searched - 1) <= MOST_DISAGREEMENT]
        sys.path.insert(0, folder)
        try:
            holds += measure(importlib.import_module("measured"), run.machine.kind)
        finally:
            if options.output:
                Path(shutil.copy(exported.path, f"{options.output}.draft")).replace(options.output)
    print("All targets are met." if all(holds) else "A target is missed.")
    return int(not all(holds))


@torch.no_grad()
def measure(fast, device: str) -> list[bool]:
    reference, holds = fast.EXPORT.reference, []
    model = reference.cast(fast.ModelNew(*reference.arguments()).to(device)).train(fast.VERIFIED.mode == "train")
    model.frozen = model.raise_on_fallback = True
    weights = {
        name: fast.follow(model, steps).data for name, steps in zip(reference.names, reference.steps, strict=True)
    }
    gpu = gpus.choose(device)
    for size in [size for size, _ in fast.VERIFIED.listed] or [{}]:
        inputs = [on(device, fast.VERIFIED.dtype, value) for value in reference.task.get_inputs(**size)]
        model(*inputs)
        bare = fast.Instance(fast.EXPORT, weights, torch.empty(0, device=device).device)
        calls = [lambda each=each, inputs=inputs: each(*inputs) for each in (model, bare.module)]
        with lease(gpu.uuid if gpu else "cpu", threading.Event()):
            ours, theirs = race(calls)
            added = statistics.median(a - b for a, b in zip(ours, theirs, strict=True))
            queued = statistics.median(a - b for a, b in zip(*race(calls, in_a_row=10), strict=True))
            told = f"a call adds {added:.1f} us to {statistics.median(theirs):.1f}"
            told += f" ({queued:.1f} us to each of ten in a row, until they return)"
            holds.append(added <= MOST_ADDED_US)
            if gpu:
                replays = [captured(call) for call in calls]
                ours, theirs = race(replays)
                ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
                own, other = map(kernels, replays)
                told += f"; a replay takes {ratio:.3f} of {statistics.median(theirs):.1f} us"
                told += f", with {len(own)} kernels against {len(other)}"
                holds += [ratio <= MOST_REPLAY_RATIO, bool(own) and own == other]
        print(f"Beside the bare candidate{f' at {size}' if size else ''}: {told}", flush=True)
    return holds


def on(device: str, dtype, value):
    if isinstance(value, tuple | list):
        return type(value)(on(device, dtype, each) for each in value)
    is_tensor = isinstance(value, torch.Tensor)
    return value.to(device, dtype if dtype and value.is_floating_point() else value.dtype) if is_tensor else value


def race(calls, in_a_row: int = 1) -> list[list[float]]:
    """Microseconds for each call on an idle device, in rounds of random order. Only a lone call is waited for."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for index in random.sample(range(len(calls)), len(calls)):
            synchronize()
            start = time.perf_counter()
            for _ in range(in_a_row):
                calls[index]()
            if in_a_row == 1:
                synchronize()
            times[index].append(1e6 * (time.perf_counter() - start) / in_a_row)
    return [each[ROUNDS // 10 :] for each in times]


def captured(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def kernels(replay) -> list[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    return sorted(event.name for event in profile.events() if event.device_type.name == "CUDA")


if __name__ == "__main__":
    sys.exit(main())
