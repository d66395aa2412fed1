"""The table of a batch's winners, beside those of a control: the best of as many replies to a plain prompt.

    kernelagent batch TASKS --attempts 8 --run-dir ours ...
    kernelagent batch TASKS --samples 8 --attempts 1 --variants 0 --templates benchmarks/plain_prompt \\
        --replies benchmarks/control_replies --run-dir control
    python benchmarks/search_table.py ours [--control control] [--include PATTERN...]

It reads the stored verdicts and measures nothing, so run both batches on one machine. In the geometric means, a side
with no correct candidate has the speed of the best baseline.

The stored control replies are for KernelBench's level 2 nos. 41, 63, 66 and 76, and for blocks that `accelerate`
captures from examples/workloads and benchmarks/olmoe_experts.py. Anthropic's Claude wrote each from the request alone,
for an H200, and none was edited. The decode layer's request lacked the rules' line on the target for `wgmma`.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from kernelagent.runs.batch.result import TaskResult, batch_result
from kernelagent.runs.batch.store import read_batch
from kernelagent.schema.verdict import Verdict
from kernelagent.tasks.discovery import matches, split_sample


def samples_of(batch: Path) -> dict[str, list[TaskResult]]:
    samples = defaultdict(list)
    for task in batch_result(read_batch(batch)).tasks:
        samples[split_sample(task.task)[0]].append(task)
    return samples


def winner(samples: list[TaskResult]) -> Verdict | None:
    return min((each.best for each in samples if each.best), key=lambda verdict: verdict.time_ms, default=None)


def speedup(verdict: Verdict | None) -> float:
    return verdict.timing.speedup if verdict else 1


def milliseconds(verdict: Verdict | None) -> str:
    return f"{verdict.time_ms:.3g} ms" if verdict else "none correct"


def columns(samples: list[TaskResult], control: list[TaskResult] | None) -> dict[str, str | float | None]:
    """A number is a speed-up, and has a mean."""
    ours = winner(samples)
    row = {
        "Ours": milliseconds(ours),
        "Over the best baseline": speedup(ours),
        "With TF32 allowed to it": ours and ours.speedup.tf32,
    }
    if control is None:
        return row
    theirs = winner(control)
    return row | {
        "Control": milliseconds(theirs),
        "Its correct replies": f"{sum(each.best is not None for each in control)} of {len(control)}",
        "Ours over the control": theirs.time_ms / ours.time_ms if ours and theirs else speedup(ours) / speedup(theirs),
    }


def mean(column: list[str | float | None]) -> float | None:
    numbers = [cell for cell in column if isinstance(cell, int | float)]
    return geometric_mean(numbers) if numbers else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("batch", type=Path)
    parser.add_argument("--control", type=Path)
    parser.add_argument("--include", nargs="+", default=["*"], metavar="PATTERN", help="as a batch takes them")
    options = parser.parse_args()
    ours = {name: each for name, each in samples_of(options.batch).items() if matches(name, options.include)}
    control = samples_of(options.control) if options.control else dict.fromkeys(ours)
    if not ours:
        parser.error(f"no task fits {' or '.join(options.include)}")
    if missing := sorted(ours.keys() - control.keys()):
        parser.error(f"the control lacks {', '.join(missing)}")
    rows = {name: columns(samples, control[name]) for name, samples in ours.items()}
    heads = list(next(iter(rows.values())))
    rows["Geometric mean"] = {head: mean([row[head] for row in rows.values()]) for head in heads}
    lines = [["Task", *heads], ["---"] * (1 + len(heads))]
    for name, row in rows.items():
        lines.append([name, *(f"{x:.2f}x" if isinstance(x, int | float) else x or "" for x in row.values())])
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    main()
