"""How a workload's results are put, in the terminal and in the report."""

from typing import NamedTuple

from kernelagent.runs import figures, wording
from kernelagent.runs.batch.workload import Accelerated, BlockResult

ESTIMATES = "A compiler fuses across blocks, so their times inside a compiled model are estimates."


class Part(NamedTuple):
    name: str
    before_ms: float
    after_ms: float | None


def setting_rows(result: Accelerated) -> list[list[str]]:
    rows = [
        [each.name, wording.milliseconds(each.time_ms) if each.time_ms else "fails", _memory(each.peak_bytes)]
        for each in result.settings
    ]
    return [["PyTorch's setting", "Time", "Peak memory"], *rows]


def block_rows(result: Accelerated) -> list[list[str]]:
    searched = result.run is not None
    heading = ["Block", "Like", "Instances", "Calls", "Share", "Floor", *["Best", "Kept"] * searched]
    return [heading, *(_block_row(block)[: len(heading)] for block in result.blocks)]


def _block_row(block: BlockResult) -> list[str]:
    share = figures.share(block.share) + " uncompiled" * (not block.in_baseline)
    floor = figures.share(block.floor_ms * block.share or None, block.time_ms)
    best = f"{block.best.timing.speedup:.2f}x" if block.best and block.best.timing else "-"
    kept = "yes" if block.kept else f"no: {block.reason.splitlines()[0] if block.reason else ''}"
    return [block.task, block.path or "the model", str(block.instances), str(block.calls), share, floor, best, kept]


def headline(result: Accelerated) -> str:
    baseline = f"{result.baseline.name}, at {wording.milliseconds(result.baseline.time_ms)}"
    if ratio := result.interval:
        speedup = f"{ratio.speedup:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"
        return f"{result.workload} takes {wording.milliseconds(result.time_ms)}: {speedup} over {baseline}."
    if not result.blocks:
        return f"No block has time to gain. PyTorch's best setting is {baseline}."
    if result.time_ms is not None:
        return f"No kernel makes {result.workload} faster. PyTorch's best setting is {baseline}."
    return f"PyTorch's best setting is {baseline}. Kernels could make that {result.most_speedup:.2f}x at the most."


def facts(result: Accelerated) -> dict[str, str]:
    found = {}
    if result.patched and result.patched.peak_bytes and result.baseline.peak_bytes:
        found["Memory"] = (
            f"{_memory(result.patched.peak_bytes)} at the peak, against {_memory(result.baseline.peak_bytes)}"
        )
    if result.served is not None:
        found["Served"] = f"{result.served:.1%} of the calls to patched blocks"
    if (each := result.difference) and each.truth == "plain":
        found["Error"] = f"{each.error:.2e} against the plain model, as no higher precision runs"
    elif each:
        found["Error"] = f"{each.error:.2e} against {each.truth}, where the plain model's is {each.plain:.2e}"
    return found


def parts(result: Accelerated) -> list[Part]:
    """Where the time goes. The totals are measured; a kept block has its time over its own speed-up."""
    total = result.baseline.time_ms or 0
    blocks = [block for block in result.blocks if block.in_baseline]
    found = [Part(x.task, x.share * total, x.share * total / _speedup(x)) for x in blocks]
    before, after = sum(part.before_ms for part in found), sum(part.after_ms or 0 for part in found)
    if not (result.patched and result.time_ms):
        return [part._replace(after_ms=None) for part in [*found, Part("the rest", total - before, None)]]
    scale = min(1, result.time_ms / after) if after else 1
    found = [part._replace(after_ms=scale * (part.after_ms or 0)) for part in found]
    return [*found, Part("the rest", total - before, result.time_ms - scale * after)]


def _speedup(block: BlockResult) -> float:
    return block.best.timing.speedup if block.kept and block.best and block.best.timing else 1


def _memory(count: int | None) -> str:
    return figures.memory(count) if count else "-"
