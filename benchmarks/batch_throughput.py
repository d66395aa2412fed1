"""New candidates judged per minute: a batch against a serial loop over stock `load_inline`, in one run.

Then candidates from the batch are measured alone, to see whether the batch's bustle changed their times.

python benchmarks/batch_throughput.py [--device cuda] [--tasks 6] [--attempts 10] [--stock 1] [--alone 6]
"""

import argparse
import secrets
import statistics
import tempfile
import time
from pathlib import Path

from batch_workloads import fenced, kernelagent, require_all_ok, write_replies
from verdict_time import baseline_seconds
from workloads import epilogue_candidate, matmul_task

from kernelagent.runs.store import read_run
from kernelagent.sandbox.devices.opening import open_evaluator
from kernelagent.sandbox.evaluator import new_seed
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task


def new_candidate(kind: str, task: str) -> str:
    """A random constant keeps it out of the build cache, which holds the precompiled headers."""
    start = "torch::Tensor finish(torch::Tensor x) {"
    source = epilogue_candidate(kind, 0, task)
    assert start in source
    return source.replace(start, f"{start} static_assert({secrets.randbits(60)} >= 0);")


def warm_up(options: argparse.Namespace) -> str:
    """Makes the headers, which is done once per machine. Gives the kind of device."""
    with open_evaluator(options.device, JudgeSettings(baseline="eager")) as evaluator:
        kind = evaluator.machine.kind
        print(f"{evaluator.machine.name} x {evaluator.devices}, torch {evaluator.machine.torch}", flush=True)
        task = Task(filename="task.py", source=matmul_task(kind))
        verdict = evaluator.evaluate(task, epilogue_candidate(kind, 0), new_seed())
        assert verdict.status == "ok", verdict.message
    return kind


def run_batch(folder: Path, kind: str, options: argparse.Namespace) -> tuple[dict, float]:
    (folder / "tasks").mkdir()
    for number in range(options.tasks):
        task = matmul_task(kind, rows=1024 + 128 * number)
        (folder / f"tasks/{number}.py").write_text(task)
        write_replies(
            folder / f"replies/{number}", [fenced(new_candidate(kind, task)) for _ in range(options.attempts)]
        )
    terms = ["--device", options.device, "--baseline", options.baseline, "--attempts", options.attempts]
    start = time.monotonic()
    result = kernelagent(
        "batch", folder / "tasks", "--replies", folder / "replies", "--run-dir", folder / "run", *terms
    )
    seconds = time.monotonic() - start
    require_all_ok(result, options.attempts)
    return result, seconds


def compare_alone(result: dict, options: argparse.Namespace) -> None:
    """Each task's first verdict, taken when the batch was busiest, against two taken with nothing else going on."""
    gaps, noise = [], []
    with open_evaluator(options.device, JudgeSettings(baseline=options.baseline)) as evaluator:
        for task in result["tasks"][: options.alone]:
            run = read_run(Path(task["run"]))
            first = run.attempts[0]
            alone, again = (evaluator.evaluate(run.task, first.code, new_seed()) for _ in range(2))
            evaluator.release(run.task)
            gaps.append(abs(first.verdict.time_ms / alone.time_ms - 1))
            noise.append(abs(again.time_ms / alone.time_ms - 1))
            times = ", ".join(f"{v.time_ms:.4f} ms ({v.speedup.eager:.3f}x)" for v in (first.verdict, alone, again))
            print(f"{task['task']}: in the batch, alone, alone again: {times}", flush=True)
            # All attempts have the same kernel, so this tells a passing disturbance from one that the batch causes.
            verdicts = [*(attempt.verdict for attempt in run.attempts), alone, again]
            course = ", ".join(f"{v.time_ms / alone.time_ms - 1:+.1%} in {v.timing.rounds}" for v in verdicts)
            print(f"    each attempt and those two, against alone, in so many rounds: {course}", flush=True)
    for label, values in (("in the batch against alone", gaps), ("alone against alone", noise)):
        print(f"{label}: median {statistics.median(values):.1%}, worst {max(values):.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--baseline", default="eager", help="The stock loop has no torch.compile either.")
    parser.add_argument("--tasks", type=int, default=6)
    parser.add_argument("--attempts", type=int, default=10)
    parser.add_argument("--stock", type=int, default=1, help="Candidates for the stock loop; each takes minutes.")
    parser.add_argument("--alone", type=int, default=6, help="Tasks to measure again alone.")
    options = parser.parse_args()
    kind = warm_up(options)
    with tempfile.TemporaryDirectory() as name:
        result, seconds = run_batch(Path(name), kind, options)
        count = options.tasks * options.attempts
        ours = 60 * count / seconds
        print(f"batch: {count} new candidates in {seconds:.1f} s, start-up included: {ours:.1f} a minute", flush=True)
        compare_alone(result, options)
        task = matmul_task(kind)
        stock = [baseline_seconds(task, new_candidate(kind, task), kind, Path(name)) for _ in range(options.stock)]
    if stock:
        theirs = 60 / statistics.mean(stock)
        print(f"serial stock loop: {theirs:.2f} a minute\nratio: {ours / theirs:.1f}x")


if __name__ == "__main__":
    main()
