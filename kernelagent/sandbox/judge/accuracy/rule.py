"""Is an output right? The rule: near the float64 truth, with PyTorch's own error and ties allowed for."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.judge.accuracy.ties import FEWEST_RUNS, PAIRS_FOR_CHOICES, Ties
from kernelagent.sandbox.judge.comparison import Distance, distance, is_exact, scale_of
from kernelagent.sandbox.judge.inputs.variants import Variant
from kernelagent.sandbox.judge.reference.reference import Reference, tf32

_BLIND = 0.5
"""An element bound this wide passes a zero in place of a typical value."""
USUAL_DRAWS = 32
_USUAL_SECONDS = 3
_FEW_ELEMENTS = 16


@dataclass
class Finding:
    """One output on one input."""

    name: str
    error: Distance
    allowed: Distance
    ordinary: float = 0
    """As for `scale_of`."""
    slack: Tensor | None = None
    """Of a failure: what was excused at each element, so that no tie is named as the fault."""

    @property
    def passes(self) -> bool:
        return self.error.within(self.allowed)

    def discount(self, output: Tensor, truth: Tensor, slack: Tensor) -> None:
        self.error = distance(output, truth, slack, self.ordinary)
        self.slack = None if self.passes else slack


class OwnError(NamedTuple):
    error: Distance
    """The worse of the baselines'."""
    uses_tf32: bool
    """Whether TF32 is its cause."""


class Yardstick(NamedTuple):
    truth: Outputs
    """Where only one of eager and float64 is finite, the type's range is the cause, and eager's is the truth."""
    errors: dict[str, OwnError]


class Usual(NamedTuple):
    """An output over several draws."""

    rms: float
    own: OwnError
    """Relative to that RMS."""


class Others(NamedTuple):
    """What other calls of the same task show."""

    largest: Callable[[], dict[str, OwnError]]
    """PyTorch's errors at its largest size, which are allowed here too."""
    usual: Callable[[], dict[str, Usual]]
    ordinary: dict[str, float]
    """For an edited input, each output's RMS on the task's own."""


def assess(
    reference: Reference,
    variant: Variant,
    inputs: Inputs,
    actual: Outputs,
    truth: Outputs,
    seed: int,
    others: Others,
    *,
    thorough: bool,
) -> tuple[list[Finding], Outputs]:
    """The findings, and the truth that they were held to. The dearer allowances are worked out only where needed.

    `thorough`: a very wide bound is narrowed if it is owed to ties, since those are excused one by one.
    """
    findings = [
        Finding(name, error, reference.bound(actual[name].dtype), others.ordinary.get(name, 0))
        for name, error in _distances(actual, truth, others.ordinary).items()
    ]
    if suspects := [finding for finding in findings if not finding.passes]:
        truth, errors = own_errors(reference, inputs, truth, others.ordinary)
        for finding in suspects:
            finding.error = distance(actual[finding.name], truth[finding.name], ordinary=finding.ordinary)
        _allow(errors, suspects, actual, reference)
    if doubtful := [finding for finding in suspects if not finding.passes]:
        _allow(others.largest(), doubtful, actual, reference)
    for finding in suspects:
        output = actual[finding.name]
        if not finding.passes and _may_cancel_by_chance(reference, inputs, output):
            _allow_usual(others.usual(), output.dtype, truth[finding.name], finding, reference)
        ties = Ties(reference, inputs, finding.name, output.dtype, truth[finding.name], seed, variant, finding.ordinary)
        if not finding.passes and variant.shifted and not is_exact(output.dtype):
            _allow_rounded_inputs(ties, finding)
        if thorough and finding.allowed.worst > _BLIND and ties.least_jump < math.inf:
            _discount_own_jumps(ties, output, finding)
        if not finding.passes:
            _allow_ties(ties, output, finding)
        if not finding.passes and ties.least_jump < finding.error.worst < math.inf:
            _allow_jumps(ties, output, finding)
        if not finding.passes:
            break  # Only the first failure is told.
    return findings, truth


def own_errors(reference: Reference, inputs: Inputs, truth: Outputs, ordinary: dict[str, float]) -> Yardstick:
    eager = reference.run(inputs)
    truth, measured = dict(truth), [_distances(eager, truth, ordinary)]
    for name, error in measured[0].items():
        if error.worst == float("inf") and eager[name].shape == truth[name].shape:
            truth[name] = torch.where(eager[name].isfinite() & truth[name].isfinite(), truth[name], eager[name])
            measured[0][name] = distance(eager[name], truth[name], ordinary=ordinary.get(name, 0))
    del eager
    for compiled in reference.baselines(inputs.size)[1:]:
        measured.append(_distances(reference.run(inputs, compiled), truth, ordinary))
    without_tf32 = measured[0]
    if reference.device.type == "cuda":
        with tf32(False):
            without_tf32 = _distances(reference.run(inputs), truth, ordinary)
    own = {}
    for name in truth:
        # A baseline that overflows here must not make every error allowed.
        worse = _worst([Distance(), *(errors[name] for errors in measured if errors[name].worst < float("inf"))])
        own[name] = OwnError(worse, worse.l2 > max(10 * without_tf32[name].l2, 2e-5))
    return Yardstick(truth, own)


def usual(draws: Iterable[Yardstick]) -> dict[str, Usual]:
    """From the upper quartile down, so that one huge output excuses nothing."""
    seen: defaultdict[str, list[tuple[float, Distance]]] = defaultdict(list)
    deadline, uses_tf32 = time.monotonic() + _USUAL_SECONDS, set()
    for number, (truth, errors) in enumerate(draws, 1):
        for name, own in errors.items():
            seen[name].append((scale_of(truth[name]).rms, own.error))
            uses_tf32 |= {name} if own.uses_tf32 else set()
        if number >= USUAL_DRAWS // 4 and time.monotonic() > deadline:
            break
    found = {}
    for name, pairs in seen.items():
        kept = sorted(pairs)[: len(pairs) - len(pairs) // 4]
        rms = kept[-1][0]
        worst = _worst([_scaled(error, its_rms / rms) for its_rms, error in kept])
        found[name] = Usual(rms, OwnError(worst, name in uses_tf32))
    return found


def _scaled(error: Distance, factor: float) -> Distance:
    return Distance(error.l2 * factor, error.worst * factor)


def _distances(outputs: Outputs, truth: Outputs, ordinary: dict[str, float]) -> dict[str, Distance]:
    return {name: distance(output, truth[name], ordinary=ordinary.get(name, 0)) for name, output in outputs.items()}


def _worst(distances: list[Distance]) -> Distance:
    return Distance(max(each.l2 for each in distances), max(each.worst for each in distances))


def _allow(errors: dict[str, OwnError], findings: list[Finding], actual: Outputs, reference: Reference) -> None:
    for finding in findings:
        if own := errors.get(finding.name):
            finding.allowed = _worst([finding.allowed, reference.bound(actual[finding.name].dtype, *own)])


def _may_cancel_by_chance(reference: Reference, inputs: Inputs, output: Tensor) -> bool:
    """A few elements can all lie near zero, or be exact by luck. In float32, the allowance for ties covers that."""
    coarse = reference.settings.precision == "reduced" or reference.uses_tf32
    coarse |= any(dtype.itemsize <= 2 for dtype in {output.dtype, *reference.dtypes(inputs)})
    return coarse and output.numel() < _FEW_ELEMENTS and not is_exact(output.dtype)


def _allow_usual(
    usuals: dict[str, Usual], dtype: torch.dtype, truth: Tensor, found: Finding, reference: Reference
) -> None:
    """Holds it to the bounds that it would have as one row of a batch."""
    if known := usuals.get(found.name):
        error, allowed = (
            _scaled(found.error, scale_of(truth, found.ordinary).rms / known.rms),
            reference.bound(dtype, *known.own),
        )
        if error.within(allowed):
            found.error, found.allowed = error, allowed


def _allow_rounded_inputs(ties: Ties, found: Finding) -> None:
    """Where a coarse type is allowed, so is one rounding of the inputs to it, which a large mean magnifies."""
    if (moved := ties.with_rounded_inputs()) is not None:
        error = distance(moved, ties.truth, ordinary=found.ordinary)
        if error.worst < math.inf:
            allowed = ties.reference.bound(ties.dtype, error, uses_tf32=True)
            found.allowed = _worst([found.allowed, allowed])


def _allow_ties(ties: Ties, output: Tensor, found: Finding) -> None:
    for run, slack in enumerate(ties.movements(output), 1):
        if (error := distance(output, ties.truth, slack, found.ordinary)).within(found.allowed):
            found.error = error
            return
        if run >= FEWEST_RUNS and error.l2 > max(found.error.l2 / 2, 0.1):
            break  # Too much is still off for ties to be the cause.
    if is_exact(output.dtype):
        found.slack = slack


def _allow_jumps(ties: Ties, output: Tensor, found: Finding) -> None:
    """A tie of three has an outcome that few jitters reach, so those go on while only single elements are off."""
    for pair, slack in enumerate(ties.jumps(8 * PAIRS_FOR_CHOICES), 1):
        found.discount(output, ties.truth, slack)
        if found.passes or (pair >= 2 * PAIRS_FOR_CHOICES and found.error.l2 > found.allowed.l2):
            return


def _discount_own_jumps(ties: Ties, output: Tensor, found: Finding) -> None:
    """PyTorch's own error may be that of a few ties, which must not widen the bounds of all other elements."""
    *_, slack = None, *ties.jumps(PAIRS_FOR_CHOICES)
    if slack is None or output.numel() < _FEW_ELEMENTS:
        return
    reference, inputs = ties.reference, ties.inputs
    answers = (reference.run(inputs, step)[found.name] for step in reference.baselines(inputs.size))
    own = _worst([distance(answer, ties.truth, slack) for answer in answers])
    if (allowed := reference.bound(output.dtype, own)).worst < found.allowed.worst / 2:
        found.allowed = allowed
        found.discount(output, ties.truth, slack)
