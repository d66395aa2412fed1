"""The table of a batch's results, beside its first attempts and a control's.

    kernelagent batch TASKS --attempts 8 --run-dir ours ...
    kernelagent batch TASKS --attempts 1 --variants 0 --templates benchmarks/plain_prompt --run-dir control ...
    python benchmarks/search_table.py ours [--control control]

It reads the stored verdicts and measures nothing. In the geometric means, a task with no correct candidate counts as 1.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from kernelagent.runs.batch.store import has_run, read_batch, run_folder
from kernelagent.runs.record import Run
from kernelagent.runs.store import read_run
from kernelagent.schema.floor import share_of_floor
from kernelagent.schema.verdict import Verdict


def runs_of(path: Path) -> dict[str, Run | None]:
    batch = read_batch(path)
    entries = batch.manifest.tasks
    return {entry.name: read_run(run_folder(batch, entry)) if has_run(batch, entry) else None for entry in entries}


def best(run: Run | None) -> Verdict | None:
    return run.best.result if run and run.best else None


def first(run: Run | None) -> Verdict | None:
    return run.answered[0].result if run and run.answered else None


def speedups(verdict: Verdict | None) -> tuple[float, float]:
    """Over eager, and over the faster baseline."""
    return (verdict.speedup.eager, verdict.timing.speedup) if verdict and verdict.status == "ok" else (1, 1)


def told(verdict: Verdict | None) -> str:
    if verdict is None or verdict.status != "ok":
        return verdict.status if verdict else "none"
    return "{:.2f}x, {:.2f}x".format(*speedups(verdict))


def facts(run: Run | None) -> list[str]:
    if not (winner := best(run)):
        return ["-"] * 5 + [str(len(run.answered) if run else 0)]
    times = (
        winner.timing.eager_ms,
        winner.timing.compile_ms,
        run.preparation.baselines_ms.get("eager+tf32"),
        winner.time_ms,
    )
    share = share_of_floor(run.preparation, winner)
    return [*(f"{ms:.3g}" if ms else "-" for ms in times), f"{share:.0%}" if share else "-", str(len(run.answered))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("batch", type=Path)
    parser.add_argument("--control", type=Path)
    options = parser.parse_args()
    runs = runs_of(options.batch)
    columns = {"Best": [best(run) for run in runs.values()], "First attempt": [first(run) for run in runs.values()]}
    if options.control:
        control = runs_of(options.control)
        columns["Control"] = [first(control.get(name)) for name in runs]
    heads = ["Task", "Eager", "Compile", "TF32", "Ours", "Of the floor", "Attempts", *columns]
    rows = [heads, ["---"] * len(heads)]
    for (name, run), *verdicts in zip(runs.items(), *columns.values(), strict=True):
        rows.append([name, *facts(run), *map(told, verdicts)])
    means = [map(geometric_mean, zip(*map(speedups, verdicts), strict=True)) for verdicts in columns.values()]
    rows.append(["Geometric mean", *[""] * 6, *("{:.2f}x, {:.2f}x".format(*mean) for mean in means)])
    print("Times are in ms. Speed-ups are over eager, then over the faster of eager and torch.compile.\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
