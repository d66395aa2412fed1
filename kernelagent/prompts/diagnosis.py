"""Says in prose what limits a correct candidate."""

import math
import re

from kernelagent.prompts.brief import Brief, Tried
from kernelagent.prompts.wording import amount, ms, named, percent, size
from kernelagent.schema.floor import share_of_floor
from kernelagent.schema.profile import Kernel, Rates, Trace
from kernelagent.schema.verdict import Verdict

_WORTH_DETAIL = 0.08
"""Of the busy time."""
_SATURATED = 75
_GLUE = re.compile(
    r"elementwise|nchwToNhwc|nhwcToNchw|CatArray|transpose|convertTensor|AddPadding|Memcpy", re.IGNORECASE
)
_LISTED_SIZES = 12
_LISTED_VARIANTS = 16
_WORK = re.compile(
    r"^# Work: `?(\w+)[^,\n]{0,80}, ~?(\d{1,9}(?:\.\d+)?) ?MB, ~?(\d{1,9}(?:\.\d+)?) ?GFLOP", re.MULTILINE
)


def diagnose(brief: Brief, tried: Tried, kernels: int) -> list[str]:
    """Paragraphs, which name at most that many kernels."""
    verdict, trace = tried.verdict, tried.trace
    paragraphs = [_floor(brief, verdict), _sizes(brief, verdict)]
    if trace and trace.kernels:
        paragraphs += [timeline(brief, tried, kernels), _waste(brief, verdict, trace)]
    return [text for text in [*paragraphs, _sweep(brief, tried), _allowances(verdict)] if text]


def _floor(brief: Brief, verdict: Verdict) -> str:
    share = share_of_floor(brief.preparation, verdict)
    if not share:
        return ""
    profile = brief.preparation.profile
    if profile and not verdict.sizes and profile.floor.under(verdict.fastest_ms or 0) < profile.floor.ms:
        return f"It has cut the reference's arithmetic. The floor of memory traffic is {percent(share)} of its time."
    return f"The floor is {percent(share)} of its time, so at most {1 / share:.2f}x is left without removing work."


def _sizes(brief: Brief, verdict: Verdict) -> str:
    lines = []
    for timed, listed in zip(verdict.sizes[:_LISTED_SIZES], brief.preparation.sizes, strict=False):
        line = f"- {size(timed.size)}: {ms(timed.fastest_ms)}, {timed.timing.speedup:.2f}x over {timed.timing.baseline}"
        line += f", floor {ms(listed.profile.floor.ms)}" if listed.profile else ""
        lines.append(line + (". That is a slowdown." if timed.timing.is_slower else ""))
    return "\n".join(["By size:", *lines]) if lines else ""


def timeline(brief: Brief, tried: Tried, most: int) -> str:
    """Its kernels in order, like the baseline's, so that the two can be read side by side."""
    trace = tried.trace or Trace()
    at = f" at {size(trace.size)}" if trace.size else ""
    overlap = " Where two overlap, the later counts from the end of the earlier." * (brief.machine.kind == "cuda")
    lines = [f"One call{at} is busy for {ms(trace.busy_ms)}.{overlap}"]
    bounds = _bounds(brief, tried.code or "")
    for kernel in trace.in_order(most):
        told = [f"- {percent(kernel.ms, trace.busy_ms)}, {ms(kernel.ms)}: {named(kernel)}{', your own' * kernel.own}."]
        stated = bounds.get(kernel.name.partition("<")[0].rpartition("::")[2], [])
        if bound := sum(stated[: kernel.calls]):
            told.append(f"Its stated work needs {ms(bound)}, so {ms(max(0, kernel.ms - bound))} is left to gain.")
            del stated[: kernel.calls]
        if kernel.ms >= _WORTH_DETAIL * trace.busy_ms:
            told += [*(_resources(brief, kernel) if kernel.own else []), *_metrics(kernel)]
        lines.append(" ".join(told))
    if (rest := trace.busy_ms - sum(kernel.ms for kernel in trace.kernels[:most])) >= 0.005 * trace.busy_ms:
        lines.append(f"- {percent(rest, trace.busy_ms)}, {ms(rest)}: all others.")
    return "\n".join(lines)


def _bounds(brief: Brief, code: str) -> dict[str, list[float]]:
    """For each kernel's launches, the time that the bytes or FLOPs in its `# Work:` lines take at the floor's rates."""
    bounds: dict[str, list[float]] = {}
    if profile := brief.preparation.profile:
        floor, rates = profile.floor, profile.rates
        ms_per_flop = floor.compute_ms / floor.flops if floor.flops else 1000 / rates.flops["float32"]
        for name, megabytes, gigaflops in _WORK.findall(code):
            memory_ms = 1e9 * float(megabytes) / rates.bytes_per_second
            bounds.setdefault(name, []).append(max(memory_ms, 1e9 * float(gigaflops) * ms_per_flop))
    return bounds


def _sweep(brief: Brief, tried: Tried) -> str:
    """What a constant does to the time shows what limits a kernel."""
    origin = tried.parent if tried.tuned else tried.id
    lines = []
    for each in brief.earlier:
        if each.id == origin or (each.tuned and each.parent == origin):
            outcome = ms(each.verdict.fastest_ms) if each.verdict.fastest_ms else each.verdict.status
            lines.append(f"- {(each.tuned or 'as written')[:160]}: {outcome}")
    return "\n".join(["Tuning has tried:", *lines[: 1 + _LISTED_VARIANTS]]) if lines[1:] else ""


def _resources(brief: Brief, kernel: Kernel) -> list[str]:
    blocks, threads = math.prod(kernel.grid or [0]), math.prod(kernel.block or [0])
    if not (blocks > 0 and threads > 0 and kernel.registers):
        return []
    shared = f", and {kernel.shared_bytes / 1024:.3g} KiB of shared memory" if kernel.shared_bytes else ""
    told = [f"{blocks} blocks of {threads} threads, with {kernel.registers} registers a thread{shared}."]
    if kernel.local_bytes:
        told.append(
            f"Each thread keeps {kernel.local_bytes} bytes in slow local memory: spilled registers, or an array whose "
            "index is not a compile-time constant."
        )
    if blocks < brief.machine.cores:
        told.append(f"That leaves {brief.machine.cores - blocks} of {brief.machine.cores} multiprocessors idle.")
    elif profile := brief.preparation.profile:
        told += _occupancy(kernel, threads, profile.rates)
    return told


def _occupancy(kernel: Kernel, threads: int, rates: Rates) -> list[str]:
    if not (rates.registers and rates.threads and rates.shared_bytes and kernel.registers):
        return []
    # Threads are handed out by the warp, registers by eight, and each block takes 1 KiB of shared memory for itself.
    threads = 32 * math.ceil(threads / 32)
    fits = {
        "Its registers leave": rates.registers // (8 * max(1, math.ceil(kernel.registers / 8)) * threads),
        "Its shared memory leaves": (rates.shared_bytes + 1024) // (max(0, kernel.shared_bytes or 0) + 1024),
    }
    limit = min(fits, key=lambda name: fits[name])
    if not 0 < fits[limit] * threads <= rates.threads / 2:
        return []
    share = percent(fits[limit] * threads, rates.threads)
    return [f"{limit} room for {fits[limit]} of its blocks on a multiprocessor, an occupancy of {share}."]


def _metrics(kernel: Kernel) -> list[str]:
    if not kernel.metrics:
        return []
    figures = ", ".join(f"{name[:40]} {value:.0f}%" for name, value in kernel.metrics.items())
    memory, compute = kernel.metrics.get("DRAM throughput"), kernel.metrics.get("compute throughput")
    if memory is None or compute is None:
        return [f"Nsight Compute: {figures}."]
    if kernel.metrics.get("L1 and shared memory throughput", 0) >= max(_SATURATED, memory, compute):
        limit = "It is bound by L1 and shared memory: reuse each value more in registers, and look for bank conflicts."
    elif kernel.metrics.get("tensor pipe", 0) >= _SATURATED and compute > memory:
        limit = "It is bound by the tensor cores, so only fewer or narrower products will help much."
    elif max(memory, compute) < 60:
        limit = "Neither memory nor arithmetic is busy: look for too few loads in flight, barriers or bank conflicts."
    elif max(memory, compute) < _SATURATED:
        limit = f"It leans on {'memory' if memory > compute else 'arithmetic'}, with some room left."
    elif memory > compute:
        limit = "It is bound by memory, so only fewer bytes will help much."
    else:
        limit = "It is bound by its instructions, so only fewer or cheaper ones will help much."
    return [f"Nsight Compute: {figures}.", limit]


def _waste(brief: Brief, verdict: Verdict, trace: Trace) -> str:
    if brief.machine.kind != "cuda":
        return ""
    told = []
    timed = next((each for each in verdict.by_size if each.size == trace.size or not verdict.sizes), None)
    time_ms = timed.fastest_ms if timed else None
    call_ms = brief.preparation.profile.floor.call_ms if brief.preparation.profile else 0  # No candidate can save it.
    if time_ms and (idle := time_ms - call_ms - trace.busy_ms) > 0.15 * time_ms:
        python = "" if timed and timed.graph_ms else "Python, and "
        told.append(
            f"The GPU is idle for {ms(idle)}, {percent(idle, time_ms)} of the call: that is {python}starting "
            f"{trace.launches} {'kernel' if trace.launches == 1 else 'kernels'}."
        )
    glue = sum(kernel.ms for kernel in trace.kernels if not kernel.own and _GLUE.search(kernel.name))
    if glue > 0.05 * trace.busy_ms:
        told.append(
            f"The libraries' copies, layout changes and pointwise passes take {ms(glue)}, and could be fused away."
        )
    return " ".join(told)


def _allowances(verdict: Verdict) -> str:
    told = []
    if (accuracy := verdict.accuracy) and accuracy.allowed:
        told.append(
            f"At its nearest to the bound, its error is {accuracy.error:.1e}, of {accuracy.allowed:.1e} allowed."
        )
    if verdict.peak_bytes:
        told.append(f"Its peak memory is {amount(verdict.peak_bytes, 'B')}.")
    if verdict.extra_bytes and verdict.extra_bytes >= 1e6:
        told.append(f"It holds {amount(verdict.extra_bytes, 'B')} between calls, beyond the weights.")
    return " ".join(told)
