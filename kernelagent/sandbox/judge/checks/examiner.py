"""Is the candidate right on one input? Draws it, calls the candidate on poisoned memory, and applies the rule."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.protocol import Delayed, Turn
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.judge.accuracy import rule
from kernelagent.sandbox.judge.accuracy.domain import Guard
from kernelagent.sandbox.judge.checks import diagnosis
from kernelagent.sandbox.judge.checks.arena import Arena
from kernelagent.sandbox.judge.checks.worker_client import WorkerClient
from kernelagent.sandbox.judge.comparison import Distance, distance, is_finite, scale_of
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.sandbox.judge.inputs.variants import VARIANTS
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask, on_meta, same_shapes
from kernelagent.sandbox.judge.reference import writes
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.schema.profile import Size
from kernelagent.schema.verdict import Accuracy

T = TypeVar("T")


class Failure(NamedTuple):
    finding: rule.Finding | None
    """None for a write to the wrong place."""
    detail: str


@dataclass
class Examiner:
    """Of one trial. Where a method takes `like`, those are eager's outputs on the meta device."""

    reference: Reference
    qualified: QualifiedTask
    hardware: Hardware
    arena: Arena
    worker: WorkerClient
    seed: int
    variant: str = "own"
    """The kind of input in use."""
    size: Size | None = None
    """The size in use."""
    accuracy: Accuracy | None = None

    def __post_init__(self) -> None:
        self.bounds: defaultdict[str, dict[str, Distance]] = defaultdict(dict)
        """By size, what each output was allowed on the task's own inputs."""
        self.usual: dict[tuple[str, str], dict[str, rule.Usual]] = {}
        """By variant and size, under the present weights."""
        self._ordinary: dict[str, dict[str, float]] = {}
        """By size, each output's RMS on the task's own inputs."""

    def draw(self, size: Size, *labels: object, call: int = 0) -> Inputs:
        seed = derive(self.seed, "check", self.variant, *size.values(), *labels)
        sampler = self.reference.sampler
        calls = max(1, sampler.calls(self.variant, size))
        return sampler.draw(self.variant, seed - seed % calls + call, size)

    def try_draw(self, size: Size, *labels: object) -> tuple[Inputs, Outputs] | None:
        """With its `like`. None if the task or the reference has no answer here."""
        inputs = unless_it_raises(lambda: self.draw(size, *labels))
        if inputs is None or not self.qualified.like_listed(inputs):
            return None
        return None if (like := self.expect(inputs, sure=False)) is None else (inputs, like)

    def expect(self, inputs: Inputs, *, sure: bool) -> Outputs | None:
        """Their `like`; None if they lie outside the reference's domain. `sure`: they are known not to."""
        if sure:
            return on_meta(self.reference.run(inputs))
        variant = VARIANTS[self.variant]
        with Guard(ordered_writes=True) if variant.discrete else nullcontext():
            outputs = unless_it_raises(lambda: self.reference.run(inputs))
        return (
            on_meta(outputs) if outputs is not None and self.qualified.usable(outputs, masked=variant.masked) else None
        )

    def call(self, inputs: Inputs, like: Outputs, delayed: Delayed | None = None) -> Outputs:
        if self.qualified.tight:
            self.hardware.release()
        calls = self.arena.plan([inputs], [like])
        self.arena.fill(calls, [inputs])
        turn_result = self.worker.take_turn(Turn(calls=calls, timed=False, delayed=delayed))
        return self.worker.outputs(calls, [inputs], turn_result.report)[0]

    def truth(self, inputs: Inputs, like: Outputs) -> Outputs:
        while True:
            try:
                truth = self.reference.truth(inputs, like)
            except torch.OutOfMemoryError:
                if not self.reference.narrow_truth():
                    raise
            else:
                # A shape that depends on the values may come out otherwise in float64.
                return truth if same_shapes(truth, like) else self.reference.run(inputs)

    def note_ordinary(self, inputs: Inputs, truth: Outputs) -> None:
        parts = writes.cropped(truth, writes.focused(inputs, truth, self.reference.terms))
        self._ordinary[named(inputs.size)] = {name: scale_of(tensor).rms for name, tensor in parts.items()}

    def agrees(self, inputs: Inputs, actual: Outputs, eager: Outputs) -> bool:
        reference, bounds = self.reference, self.bounds[named(inputs.size)]
        inputs = writes.focused(inputs, eager, reference.terms)
        expected = writes.cropped(eager, inputs)
        for name, output in writes.cropped(actual, inputs).items():
            error = distance(output, expected[name], ordinary=reference.least_scales.get(name, 0))
            if not error.within(bounds.get(name) or reference.bound(output.dtype)):
                return False
        return not writes.stray_write(actual, inputs)

    def failure_beside(
        self, inputs: Inputs, actual: Outputs, eager: Outputs, *, edited: bool = False
    ) -> Failure | None:
        """Eager's output will do, unless they differ. Then the full rule decides, and `eager` is emptied for room."""
        if self.agrees(inputs, actual, eager):
            return None
        like = on_meta(eager)
        eager.clear()
        return self.failure(inputs, actual, self.truth(inputs, like), edited=edited)

    def failure(
        self, inputs: Inputs, actual: Outputs, truth: Outputs, *, thorough: bool = False, edited: bool = False
    ) -> Failure | None:
        """Of the first output that is wrong. `thorough` is as for `assess`.

        `edited`, whatever the variant: an output may be far smaller than on the task's own inputs.
        """
        reference, variant, size = self.reference, VARIANTS[self.variant], inputs.size
        actual = reference.in_order(actual)
        if variant.masked:
            actual = {name: _where_finite(output, truth[name]) for name, output in actual.items()}
        inputs = writes.focused(inputs, truth, reference.terms)
        if stray := writes.stray_write(actual, inputs):
            return Failure(None, f"On {variant.description}, {stray}")
        actual, truth = writes.cropped(actual, inputs), writes.cropped(truth, inputs)
        others = rule.Others(
            partial(self._errors_at_most, size), partial(self._usual_at, size), self._ordinary_at(size, edited)
        )
        seed = derive(self.seed, "jitter")
        findings, truth = rule.assess(reference, variant, inputs, actual, truth, seed, others, thorough=thorough)
        for finding in findings:
            if not finding.passes:
                detail = diagnosis.mismatch(finding, actual[finding.name], truth[finding.name], variant.description)
                part = writes.extent(finding.name, inputs)
                return Failure(finding, f"{detail} {part} Places count from there." if part else detail)
            if self.variant == "own":
                self.bounds[named(size)].setdefault(finding.name, finding.allowed)
            found = Accuracy(error=finding.error.l2, allowed=finding.allowed.l2, truth=reference.truth_name)
            self.accuracy = max(self.accuracy or found, found, key=_nearness)
        return None

    def _errors_at_most(self, here: Size) -> dict[str, rule.OwnError]:
        """At the largest size. On a few elements PyTorch is often exact by luck, and elsewhere only eager may run."""
        largest = self.reference.sampler.size
        if here == largest or (drawn := self.try_draw(largest)) is None:
            return {}
        return self._own_errors(*drawn, self._ordinary_at(largest)).errors

    def _own_errors(self, inputs: Inputs, like: Outputs, ordinary: dict[str, float]) -> rule.Yardstick:
        truth = self.truth(inputs, like)
        inputs = writes.focused(inputs, truth, self.reference.terms)
        return rule.own_errors(self.reference, inputs, writes.cropped(truth, inputs), ordinary)

    def _ordinary_at(self, size: Size, edited: bool = False) -> dict[str, float]:
        ordinary = self._ordinary.get(named(size), {}) if edited or VARIANTS[self.variant].edited else {}
        return ordinary | self.reference.least_scales

    def _usual_at(self, size: Size) -> dict[str, rule.Usual]:
        if (key := (self.variant, named(size))) not in self.usual:
            draws = filter(None, (self.try_draw(size, "usual", number) for number in range(rule.USUAL_DRAWS)))
            self.usual[key] = rule.usual(self._own_errors(*drawn, {}) for drawn in draws)
        return self.usual[key]


def unless_it_raises(work: Callable[[], T]) -> T | None:
    try:
        return work()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # noqa: BLE001 - the task's own code
        return None


def _where_finite(output: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """A candidate has to be right only where the reference is finite."""
    if output.shape != truth.shape or is_finite(truth):
        return output
    return torch.where(truth.isfinite(), output, truth.to(output.dtype))


def _nearness(accuracy: Accuracy) -> float:
    return accuracy.error / accuracy.allowed if accuracy.allowed else -1
