"""The report's tables of profiles, traces and sizes. Each has its heading first."""

from typing import NamedTuple

from kernelagent.runs import figures, wording
from kernelagent.runs.batch.result import BatchResult
from kernelagent.runs.batch.wording import task_rows
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.profile import Floor, Kernel, Profile, Rates, Trace
from kernelagent.schema.verdict import Verdict


class Cell(NamedTuple):
    text: str
    style: str
    """A class in page.css."""
    share: float = 0
    """How much of its bar is filled."""
    anchor: str = ""


Rows = list[list[str | Cell]]
_FORMATS = {"float32": "float32", "tf32": "TF32", "half": "half precision"}


def profiles(preparation: Preparation) -> list[tuple[str, Profile]]:
    """With the size of each, the slowest first."""
    found = [(figures.size(each.size), each.profile) for each in preparation.slowest_first if each.profile]
    return found or ([("", preparation.profile)] if preparation.profile else [])


def operators(profile: Profile) -> Rows:
    rows: Rows = [["Operator", "Arguments", "Calls", "Time", "Share", "FLOP rate", "Bandwidth"]]
    for each in profile.operators:
        work = [(each.flops, "FLOP"), (each.bytes, "B")]
        rates = [figures.rate(1000 * count / each.ms, unit) if count and each.ms > 0 else "-" for count, unit in work]
        rows.append([each.name, Cell(each.arguments, "long"), *_times(each.calls, each.ms, profile.busy_ms), *rates])
    return rows


def kernels(trace: Trace) -> Rows:
    """Columns that the device says nothing about are left out."""
    rows: Rows = [["Kernel", "Code", "Calls", "Time", "Share", "Launch", "Resources", "Nsight Compute"]]
    for each in trace.kernels:
        launch = " of ".join("x".join(map(str, extent)) for extent in (each.grid, each.block) if extent)
        metrics = ", ".join(f"{name} {value:.0f}%" for name, value in each.metrics.items())
        details = [Cell(text, "wraps") if text else "" for text in (launch, _resources(each), metrics)]
        times = _times(each.calls, each.ms, trace.busy_ms)
        rows.append([Cell(each.name, "long"), "own" * each.own, *times, *details])
    filled = [index for index in range(len(rows[0])) if any(row[index] for row in rows[1:])]
    return [[row[index] for index in filled] for row in rows]


def _times(calls: int, ms: float, whole: float) -> list[str | Cell]:
    filled = min(1, max(0, ms / whole)) if whole > 0 else 0
    return [str(calls), wording.milliseconds(ms), Cell(figures.share(ms, whole), "share", filled)]


def _resources(kernel: Kernel) -> str:
    sizes = {"shared": kernel.shared_bytes, "local": kernel.local_bytes}
    parts = [f"{figures.memory(count)} {kind}" for kind, count in sizes.items() if count]
    return ", ".join([f"{kernel.registers} registers"] * bool(kernel.registers) + parts)


def sizes(preparation: Preparation, verdict: Verdict) -> Rows:
    rows: Rows = [["Size", "Time", "Eager", "Best baseline", "Speed-up", "Of floor"]]
    for each in verdict.sizes:
        profile = next((listed.profile for listed in preparation.sizes if listed.size == each.size), None)
        share = profile.floor.share(each.fastest_ms) if profile else None
        times = map(wording.milliseconds, (each.fastest_ms, each.timing.eager_ms, each.timing.best_ms))
        speedup = wording.speedup(each.timing)
        marked = Cell(f"{speedup}: slower", "bad") if each.timing.is_slower else speedup
        rows.append([figures.size(each.size), *times, marked, figures.floor_share(share)])
    return rows


def tasks(result: BatchResult) -> Rows:
    """Each name leads to the task's attempts."""
    heading, *rows = task_rows(result.tasks, dry_run=result.dry_run)
    linked: Rows = [[*heading]]
    for number, (task, row) in enumerate(zip(result.tasks, rows, strict=True), 1):
        linked.append([Cell(task.task, "", anchor=f"task-{number}" if task.run else ""), *row[1:]])
    return linked


def floor(least: Floor) -> str:
    parts = (
        f"Moving {figures.memory(least.bytes)} takes {wording.milliseconds(least.memory_ms)}"
        + f", {least.flops / 1e9:.4g} GFLOP take {wording.milliseconds(least.compute_ms)}" * bool(least.flops)
        + f", and a call {wording.milliseconds(least.call_ms)}"
    )
    return f"The floor is {wording.milliseconds(least.ms)}, set by {figures.BOUNDS[least.bound]}. {parts}."


def rates(device: Rates) -> str:
    matmuls = [f"{figures.rate(flops, 'FLOP')} in {_FORMATS.get(kind, kind)}" for kind, flops in device.flops.items()]
    return (
        f"{figures.rate(device.bytes_per_second, 'B')} from memory; matmuls at {', '.join(matmuls)}; "
        f"{figures.memory(device.cache_bytes)} of cache"
    )
