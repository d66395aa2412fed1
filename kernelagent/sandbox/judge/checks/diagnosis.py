"""Why is it wrong? Found by experiment, and put so that a model can act on it."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from kernelagent.sandbox.harness.protocol import GRADIENT
from kernelagent.sandbox.harness.step import Step
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import State, gather
from kernelagent.sandbox.judge.accuracy.rule import Finding
from kernelagent.sandbox.judge.comparison import alike, distance, errors, is_exact, scale_of
from kernelagent.sandbox.judge.inputs.variants import VARIANTS
from kernelagent.sandbox.judge.reference.copying import copied
from kernelagent.sandbox.judge.reference.reference import Reference

_PROBE_SECONDS = 3
_LEAST_PROBES = 4
OF_SCALES = (
    "Wrong only where a scale or a gate among the weights is negative or zero, or has grown past 1, as training "
    "leaves some. Don't move one past a maximum or an activation, nor divide by it."
)


def mismatch(finding: Finding, actual: Tensor, truth: Tensor, where: str) -> str:
    """Which output, by how much, and at which elements."""
    name, error, allowed = finding.name, finding.error, finding.allowed
    if actual.shape != truth.shape:
        return f"On {where}, {name} has shape {list(actual.shape)}, not {list(truth.shape)}."
    if name.startswith(GRADIENT) and not actual.any():
        return f"On {where}, {name} is missing or all zeros. Call the kernels through a torch.autograd.Function."
    count, first, last, worst = _locate(actual, truth, finding)
    at = _index(worst, truth.shape)
    example = f"{f'at {at} ' if at else ''}it is {_number(actual[tuple(at)])} and should be {_number(truth[tuple(at)])}"
    span = f", the first at {_index(first, truth.shape)} and the last at {_index(last, truth.shape)}" * (count > 1)
    spread = f"{count:,} of {truth.numel():,} elements are off{span}; " * (count > 0 and truth.numel() > 1)
    if is_exact(actual.dtype):
        return f"On {where}, {name} differs: {spread}{example}."
    if error.worst == float("inf"):
        return f"On {where}, {name} is NaN, infinite or never written in places: {spread}{example}."
    return (
        f"On {where}, {name} has a relative error of {error.l2:.1e} ({allowed.l2:.1e} is allowed): {spread}{example}."
    )


def pattern(failed: list[str], passed: list[str]) -> str | None:
    """What the kinds of input that fail have in common."""
    if "own" in failed or not passed:
        return None
    if all(VARIANTS[name].edited for name in failed):
        kinds, advice = [VARIANTS[name].description for name in failed], [VARIANTS[name].advice for name in failed]
        return f"Wrong only on {', and on '.join(kinds)}. {' '.join(dict.fromkeys(advice))}"
    failed = [name for name in failed if not VARIANTS[name].edited]
    if "signed" in failed and set(failed) <= {name for name, v in VARIANTS.items() if "signed" in v.groups}:
        return "Wrong only for negative inputs."
    if failed == ["negative"]:
        return "Wrong only for negative inputs with no positive one among them: look for a maximum that starts at 0."
    if failed == ["ramp"]:
        return (
            "Wrong only where the scale rises towards an input's end: look for a dropped tail, "
            "or for a statistic that is taken from the wrong part."
        )
    if set(failed) <= {"outliers", "ramp"}:
        return "Wrong only with outliers, some of which are an input's last elements: look for a dropped tail."
    if set(failed) <= {"large", "signed_large", "outliers"}:
        return "Wrong only for large inputs: look for overflow, or an approximation that holds only near zero."
    if set(failed) <= {"signed_small", "negative"}:  # An activation makes negative inputs small.
        also = " and all-negative ones" * ("negative" in failed)
        return f"Wrong only for small inputs{also}: look for a missing or misplaced epsilon, or underflow."
    return "Right on the task's own inputs only. A kernel must not rely on the values that get_inputs draws."


def low_precision(reference: Reference, finding: Finding, output: Tensor) -> str | None:
    spread_evenly = output.numel() >= 64 and finding.error.worst < 60 * finding.error.l2
    if output.dtype != torch.float32 or reference.settings.precision != "strict" or not spread_evenly:
        return None
    if finding.allowed.l2 < finding.error.l2 < 8e-3:
        level = "float16" if finding.error.l2 < 1.2e-3 else "bfloat16"
        return (
            f"This is {level}-level error under strict, as from TF32, half types or a coarse approximation. "
            "Compute to float32 accuracy."
        )
    return None


def other_mode(reference: Reference, inputs: Inputs, name: str, actual: Tensor) -> str | None:
    asked = reference.settings.mode
    other = "train" if asked == "eval" else "eval"
    try:
        model = copied(reference.model).train(other == "train")
        for module in model.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                module.eval()
        there, here = reference.run(inputs, Step(model, reference.terms))[name], reference.run(inputs)[name]
    except Exception:  # noqa: BLE001 - the task need not run in the other mode
        return None
    if distance(actual, there).l2 < 0.01 * distance(actual, here).l2:
        return f"Right in {other} mode, but {asked} was asked for."
    return None


def ignored_weights(
    reference: Reference, inputs: Inputs, actual: Outputs, rerun: Callable[[State], Outputs]
) -> list[str]:
    """The weights that change the reference's output and not the candidate's. `rerun` loads a new candidate."""
    stored, loose = gather(reference.model)
    names = sorted((n for n in stored if stored[n].is_floating_point()), key=lambda n: n not in reference.were_constant)
    expected = reference.run(inputs)
    deadline, ignored = time.monotonic() + _PROBE_SECONDS, []
    for number, name in enumerate(names):
        if number >= _LEAST_PROBES and time.monotonic() > deadline:
            break
        original = stored[name].clone()
        try:
            stored[name].mul_(1.5 + torch.rand_like(original))
            if not alike(reference.run(inputs), expected) and alike(rerun((stored, loose)), actual):
                ignored.append(name)
        finally:
            stored[name].copy_(original)
    return ignored


def _locate(actual: Tensor, truth: Tensor, finding: Finding) -> tuple[int, int, int, int]:
    """How many elements are past the bound; and the flat places of the first, the last and the worst."""
    count, first, last, worst, largest, start = 0, -1, 0, 0, -1.0, 0
    for _, relative in errors(actual, truth, scale_of(truth, finding.ordinary), finding.slack):
        if len(off := (relative > finding.allowed.worst).nonzero()):
            count, first, last = count + len(off), start + int(off[0]) if first < 0 else first, start + int(off[-1])
        if float(relative.max()) > largest:
            largest, worst = float(relative.max()), start + int(relative.argmax())
        start += len(relative)
    return count, first, last, worst


def _index(flat: int, shape: torch.Size) -> list[int]:
    index: list[int] = []
    for size in reversed(shape):
        flat, place = divmod(flat, size)
        index.insert(0, place)
    return index


def _number(element: Tensor) -> str:
    return str(element.item()) if is_exact(element.dtype) else f"{element.item():.7g}"
