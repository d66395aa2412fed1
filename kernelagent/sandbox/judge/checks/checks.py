"""Is the candidate correct? One call on each kind of input, on poisoned memory."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.protocol import Loading, Ruling, Turn
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import State, gather
from kernelagent.sandbox.judge.accuracy.domain import Guard
from kernelagent.sandbox.judge.accuracy.rule import (
    USUAL_DRAWS,
    Finding,
    Others,
    OwnError,
    Usual,
    Yardstick,
    assess,
    own_errors,
    usual,
)
from kernelagent.sandbox.judge.checks import diagnosis
from kernelagent.sandbox.judge.checks.arena import Arena
from kernelagent.sandbox.judge.checks.causes import Causes
from kernelagent.sandbox.judge.checks.worker_client import WorkerClient
from kernelagent.sandbox.judge.comparison import Distance, distance, is_finite, scale_of
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.sandbox.judge.inputs.sizes import named, product
from kernelagent.sandbox.judge.inputs.variants import VARIANTS
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask, on_meta, same_shapes
from kernelagent.sandbox.judge.reference import writes
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Stop, refusal
from kernelagent.schema.profile import Size
from kernelagent.schema.verdict import Accuracy

T = TypeVar("T")
_REDRAWS = 3
"""An edit that the reference took in qualification may leave its domain on another draw."""


class Failure(NamedTuple):
    finding: Finding | None
    """None for a write to the wrong place."""
    detail: str


class Checks:
    def __init__(
        self,
        reference: Reference,
        qualified: QualifiedTask,
        hardware: Hardware,
        arena: Arena,
        worker: WorkerClient,
        seed: int,
    ) -> None:
        self.reference, self.qualified, self.hardware = reference, qualified, hardware
        self.arena, self.worker, self.seed = arena, worker, seed
        self.variant = "own"
        """The kind of input in use."""
        self.size: Size | None = None
        """The size in use."""
        self._size_before: Size | None = None
        """That of the call before, if it was another."""
        self._nearest: Finding | None = None
        self._bounds: defaultdict[str, dict[str, Distance]] = defaultdict(dict)
        self._ordinary: dict[str, dict[str, float]] = {}
        """By size, each output's RMS on the task's own inputs."""
        self._homeless: list[str] = []
        self.usual: dict[tuple[str, str], dict[str, Usual]] = {}
        """By variant and size, under the present weights."""

    @property
    def accuracy(self) -> Accuracy | None:
        if self._nearest is None:
            return None
        return Accuracy(
            error=self._nearest.error.l2,
            allowed=self._nearest.allowed.l2,
            truth=self.reference.truth_name,
        )

    def run(self) -> None:
        """Loads the candidate, and raises `Stop` unless it is right on every kind of input, at every listed size."""
        # The smallest first, so that a workspace that is sized on the first call shows.
        sizes = sorted((task_size.size for task_size in self.qualified.task_sizes), key=product)
        negated = self._check_lone_scales(sizes[0]) if self.reference.scales.lone else None
        self._homeless = self.worker.load(gather(self.reference.model))
        for number, size in enumerate(sizes):
            if number:
                self.worker.renew()
            self._check_variants(size)
        if negated:  # Told last, since any other fault shows there too.
            self.variant, self.size = "own", sizes[0]
            raise refusal("wrong", f"{diagnosis.OF_SCALES} {negated.detail}")

    def check_size(self, size: Size, *, outliers: bool = True) -> bool:
        """Raises `Stop` if it is wrong. False if the reference has no answer at this size."""
        self.worker.renew()
        if not (self._check_once("signed", size) or self._check_once("own", size)):
            return False
        if outliers:
            self._check_once("outliers", size)
        return True

    def is_wrong(self, inputs: Inputs) -> bool:
        """With no word on why. Where the reference gives NaN, any value will do.

        A NaN among the inputs may spread further than in the reference, though not over a whole output. That could hide
        a fault, so such inputs are also tried with zeros in its place.
        """
        sure = not all(map(is_finite, inputs.tensors))
        if (like := _unless_it_raises(lambda: self._expect(inputs, sure=sure))) is None:
            return False
        has_nan = any(tensor.isnan().any() for tensor in inputs.tensors)
        actual, truth = self._call(inputs, like), self._truth(inputs, like)
        reached = any(tensor.isnan().any() for tensor in truth.values())
        for name, output in actual.items():
            if reached and output.shape == truth[name].shape:
                free = truth[name].isnan() | (output.isnan() & (has_nan and not output.isnan().all()))
                actual[name] = torch.where(free, truth[name].to(output), output)
        if self._first_failure(inputs, actual, truth):
            return True
        del actual, truth
        return has_nan and reached and self.is_wrong(inputs.map(_without_nan))

    def confirm(self, inputs: Inputs, actual: Outputs, eager: Outputs) -> None:
        """For a timed call: eager's output will do, unless they differ. Then the full rule decides."""
        if self.agrees(inputs, actual, eager):
            return
        eager.clear()  # The truth needs the room.
        if failure := self._first_failure(inputs, actual, self._truth(inputs, actual)):
            raise refusal("wrong", f"{self._causes(inputs, on_meta(actual)).of_a_later_call()} {failure.detail}")

    def agrees(self, inputs: Inputs, actual: Outputs, eager: Outputs) -> bool:
        reference, bounds = self.reference, self._bounds[named(inputs.size)]
        inputs = writes.focused(inputs, eager, reference.terms)
        eager, least = writes.cropped(eager, inputs), reference.least_scales
        return not writes.stray_write(actual, inputs) and all(
            distance(output, eager[name], ordinary=least.get(name, 0)).within(
                bounds.get(name) or reference.bound(output.dtype)
            )
            for name, output in writes.cropped(actual, inputs).items()
        )

    def answer(self, inputs: Inputs) -> Outputs | None:
        """Eager's; None if this draw lies outside the reference's domain."""
        with Guard(ordered_writes=True) if VARIANTS[self.variant].discrete else nullcontext():
            outputs = _unless_it_raises(lambda: self.reference.run(inputs))
        masked = VARIANTS[self.variant].masked
        return outputs if outputs is not None and self.qualified.usable(outputs, masked=masked) else None

    def _check_once(self, variant: str, size: Size) -> bool:
        if variant not in self.qualified.preparation.variants:
            return False
        self.variant = variant
        if (drawn := self._try_draw(size)) is None or not self.arena.fits(*drawn):
            return False
        self._move_to(size)
        if fault := self._fault(*drawn):
            raise refusal("wrong", fault)
        return True

    def _move_to(self, size: Size) -> None:
        self._size_before, self.size = None if size == self.size else self.size, size

    def _check_variants(self, size: Size) -> None:
        self._move_to(size)
        faults: dict[str, str] = {}
        variants = self.qualified.preparation.variants
        for self.variant in variants:
            if fault := self._check_variant(size):
                faults[self.variant] = fault
                if self.variant == "own":
                    break
            self._size_before = None
        if faults:
            cause = diagnosis.pattern(list(faults), [name for name in variants if name not in faults])
            raise refusal("wrong", " ".join(filter(None, [cause, faults.get("signed") or next(iter(faults.values()))])))

    def _check_variant(self, size: Size) -> str | None:
        faults = (self._check_call(size, call) for call in range(self.reference.sampler.calls(self.variant, size)))
        return next(filter(None, faults), None)

    def _check_call(self, size: Size, call: int) -> str | None:
        for again in range(_REDRAWS if VARIANTS[self.variant].edited else 1):
            inputs = self._draw(size, *[again] * again, call=call)
            if (like := self._expect(inputs, sure=self.variant == "own")) is not None:
                return self._fault(inputs, like)
        return None

    def _check_lone_scales(self, size: Size) -> Failure | None:
        """Their other sign goes to a second instance, or to the first if the candidate keeps that one's in a global."""
        self.size = size
        # The trial's own weights go first, so that they are the ones that a global keeps.
        if self._failure_with_lone_scales(size, 1, "new"):
            return None
        how: Loading
        for how in ("beside", "in_place"):
            negated = self._failure_with_lone_scales(size, -1, how)
            # If it does not follow a change that keeps the sign either, the sign is not the cause.
            if not negated or not self._failure_with_lone_scales(size, 0.5, how):
                return negated
        return None

    def _failure_with_lone_scales(self, size: Size, factor: float, how: Loading) -> Failure | None:
        with self.reference.lone_scales_times(factor):
            self.worker.load(gather(self.reference.model), how)
            drawn = self._try_draw(size, "negated")
            failure = self._first_failure(drawn[0], self._call(*drawn), self._truth(*drawn)) if drawn else None
        if how == "beside":
            self.worker.rearrange("drop_second")
        elif how == "in_place":
            self.worker.load(gather(self.reference.model), how)
        self._bounds.clear()
        self.usual.clear()
        return failure

    def _draw(self, size: Size, *labels: object, call: int = 0) -> Inputs:
        seed = derive(self.seed, "check", self.variant, *size.values(), *labels)
        sampler = self.reference.sampler
        calls = max(1, sampler.calls(self.variant, size))
        return sampler.draw(self.variant, seed - seed % calls + call, size)

    def _try_draw(self, size: Size, *labels: object) -> tuple[Inputs, Outputs] | None:
        """With eager's outputs on the meta device. None if the task or the reference has no answer here."""
        inputs = _unless_it_raises(lambda: self._draw(size, *labels))
        if (
            inputs is None
            or not self.qualified.like_listed(inputs)
            or (like := self._expect(inputs, sure=False)) is None
        ):
            return None
        return inputs, like

    def _expect(self, inputs: Inputs, *, sure: bool) -> Outputs | None:
        """Eager's outputs, on the meta device. `sure`: these inputs are known to lie in the reference's domain."""
        outputs = self.reference.run(inputs) if sure else self.answer(inputs)
        return None if outputs is None else on_meta(outputs)

    def _fault(self, inputs: Inputs, like: Outputs) -> str | None:
        try:
            actual = self._call(inputs, like)
        except Stop as stop:
            if isinstance(stop.outcome, Ruling) and VARIANTS[self.variant].edited:
                verdict = stop.outcome.verdict
                verdict.message = f"On {VARIANTS[self.variant].description}: {verdict.message}"
            raise
        truth = self._truth(inputs, like)
        if self.variant == "own":
            parts = writes.cropped(truth, writes.focused(inputs, truth, self.reference.terms))
            self._ordinary[named(inputs.size)] = {name: scale_of(tensor).rms for name, tensor in parts.items()}
            del parts
        # Elsewhere a wide bound has other causes: large values, or the error at another size.
        thorough = VARIANTS[self.variant].keeps_scale and inputs.size == self.reference.sampler.size
        if not (failure := self._first_failure(inputs, actual, truth, thorough=thorough)):
            return None
        del truth
        causes, cause = self._causes(inputs, like), ""
        if self._size_before:
            cause = causes.of_a_new_size(self._size_before)
        elif self.variant == "own" and failure.finding:
            cause = causes.of_a_first_call(
                failure.finding, actual, self._homeless, self.seed, tight=self.qualified.tight
            )
        return f"{cause} {failure.detail}".lstrip()

    def _causes(self, inputs: Inputs, like: Outputs) -> Causes:
        def rerun(state: State) -> Outputs:
            self.worker.load(state)
            return self._call(inputs, like)

        def is_right(again: Outputs) -> bool:
            return not self._first_failure(inputs, again, self._truth(inputs, like))

        return Causes(self.reference, inputs, rerun, is_right)

    def _call(self, inputs: Inputs, like: Outputs) -> Outputs:
        if self.qualified.tight:
            self.hardware.release()
        calls = self.arena.plan([inputs], [like])
        self.arena.fill(calls, [inputs])
        turn_result = self.worker.take_turn(Turn(calls=calls, timed=False))
        return self.worker.outputs(calls, [inputs], turn_result.report)[0]

    def _truth(self, inputs: Inputs, like: Outputs) -> Outputs:
        while True:
            try:
                truth = self.reference.truth(inputs, like)
            except torch.OutOfMemoryError:
                if not self.reference.narrow_truth():
                    raise
            else:
                # A shape that depends on the values may come out otherwise in float64.
                return truth if same_shapes(truth, like) else self.reference.run(inputs)

    def _first_failure(
        self, inputs: Inputs, actual: Outputs, truth: Outputs, *, thorough: bool = False
    ) -> Failure | None:
        size, actual, where = inputs.size, self.reference.in_order(actual), VARIANTS[self.variant].description
        if VARIANTS[self.variant].masked:
            actual = {name: _where_finite(output, truth[name]) for name, output in actual.items()}
        inputs = writes.focused(inputs, truth, self.reference.terms)
        if stray := writes.stray_write(actual, inputs):
            return Failure(None, f"On {where}, {stray}")
        actual, truth = writes.cropped(actual, inputs), writes.cropped(truth, inputs)
        others = Others(
            partial(self._errors_at_the_largest_size, size), partial(self._usual_at, size), self._ordinary_at(size)
        )
        findings, truth = assess(
            self.reference,
            VARIANTS[self.variant],
            inputs,
            actual,
            truth,
            derive(self.seed, "jitter"),
            others,
            thorough=thorough,
        )
        for finding in findings:
            if not finding.passes:
                detail = diagnosis.mismatch(finding, actual[finding.name], truth[finding.name], where)
                part = writes.extent(finding.name, inputs)
                return Failure(finding, f"{detail} {part} Places count from there." if part else detail)
            if self.variant == "own":
                self._bounds[named(inputs.size)].setdefault(finding.name, finding.allowed)
            if self._nearest is None or _nearness(finding) > _nearness(self._nearest):
                self._nearest = finding
        return None

    def _errors_at_the_largest_size(self, here: Size) -> dict[str, OwnError]:
        """On a few elements PyTorch is often exact by luck, and at an unlisted size only eager's error is known."""
        largest = self.reference.sampler.size
        if here == largest or (drawn := self._try_draw(largest)) is None:
            return {}
        return self._own_errors(*drawn, self._ordinary_at(largest)).errors

    def _own_errors(self, inputs: Inputs, like: Outputs, ordinary: dict[str, float]) -> Yardstick:
        truth = self._truth(inputs, like)
        inputs = writes.focused(inputs, truth, self.reference.terms)
        return own_errors(self.reference, inputs, writes.cropped(truth, inputs), ordinary)

    def _ordinary_at(self, size: Size) -> dict[str, float]:
        ordinary = self._ordinary.get(named(size), {}) if VARIANTS[self.variant].edited else {}
        return ordinary | self.reference.least_scales

    def _usual_at(self, size: Size) -> dict[str, Usual]:
        if (key := (self.variant, named(size))) not in self.usual:
            draws = filter(None, (self._try_draw(size, "usual", number) for number in range(USUAL_DRAWS)))
            self.usual[key] = usual(self._own_errors(*drawn, {}) for drawn in draws)
        return self.usual[key]


def _unless_it_raises(work: Callable[[], T]) -> T | None:
    try:
        return work()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # noqa: BLE001 - the task's own code
        return None


def _without_nan(_: int, tensor: torch.Tensor) -> torch.Tensor:
    values = footprint(tensor := exact_copy(tensor))
    values.copy_(torch.where(values.isnan(), torch.zeros_like(values), values))
    return tensor


def _where_finite(output: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """A candidate has to be right only where the reference is finite."""
    if output.shape != truth.shape or is_finite(truth):
        return output
    return torch.where(truth.isfinite(), output, truth.to(output.dtype))


def _nearness(finding: Finding) -> float:
    return finding.error.l2 / finding.allowed.l2 if finding.allowed.l2 else -1
