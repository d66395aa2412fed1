"""Puts a correct candidate's times in words, for the model that wrote it."""

from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.schema.baselines import title
from kernelagent.schema.verdict import SizeTiming, Verdict


def summary(verdict: Verdict, obstacle: str, faults: list[str]) -> str:
    """`obstacle` is why it was not replayed, and `faults` are its other reasons to be no drop-in."""
    timing, speedup = verdict.timing, verdict.speedup
    assert timing
    lead = "As a geometric mean over the listed sizes, " * bool(verdict.sizes)
    replay = f", and {verdict.graph_ms:.4g} ms replayed as a CUDA graph" if verdict.graph_ms else ""
    told = (
        f"Correct. {lead}{verdict.time_ms:.4g} ms a call{replay}: {timing.speedup:.2f}x the speed of the best baseline"
    )
    if not verdict.sizes:
        told += f", {title(timing.baseline)} ({timing.baselines_ms[timing.baseline]:.4g} ms)"
    if len(timing.baselines_ms) > 1:
        told += f". A call has {speedup.eager:.2f}x the speed of eager ({timing.eager_ms:.4g} ms)"
    if timing.compile_ms:
        told += f" and {speedup.compile:.2f}x that of torch.compile ({timing.compile_ms:.4g} ms)"
    sentences = [f"{told}.", *map(_at_size, verdict.sizes)]
    if slower := [named(each.size) for each in verdict.by_size if each.timing.is_slower]:
        sentences.append(f"It is slower than PyTorch{' at ' * bool(verdict.sizes)}{' and at '.join(slower)}.")
    if verdict.peak_bytes is not None:
        others = "".join(f"; {title(name)}, {peak / 2**20:,.0f}" for name, peak in verdict.baselines_peak_bytes.items())
        sentences.append(
            f"At its peak a step takes {verdict.peak_bytes / 2**20:,.0f} MiB beside inputs and weights{others}."
        )
    if timing.signed:
        sentences.append("It is slower on signed inputs than on the task's own, so it is given that time.")
    if timing.restrided:
        sentences.append("Its output has other strides than the reference's, so its time includes a copy to those.")
    if not verdict.drop_in:
        sentences.append("But it is no drop-in.")
    sentences += [f"{fault[0].upper()}{fault[1:]}." for fault in faults]
    if obstacle:
        sentences.append(f"It cannot be replayed as a CUDA graph, which would save its launches: {obstacle}.")
    return " ".join(sentences)


def _at_size(timed: SizeTiming) -> str:
    speed = f"{timed.timing.speedup:.2f}x the speed of {title(timed.timing.baseline)}"
    return f"At {named(timed.size)}: {timed.fastest_ms:.4g} ms, {speed}."
