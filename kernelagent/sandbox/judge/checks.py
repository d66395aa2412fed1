"""Is the candidate correct? One call on each kind of input, on poisoned memory."""

from contextlib import suppress

import torch

from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.protocol import Turn
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.judge import diagnosis
from kernelagent.sandbox.judge.accuracy import Finding, assess
from kernelagent.sandbox.judge.arena import Arena
from kernelagent.sandbox.judge.comparison import Distance, bound, distance
from kernelagent.sandbox.judge.defendant import Defendant
from kernelagent.sandbox.judge.inputs import VARIANTS, derive
from kernelagent.sandbox.judge.qualification import Dossier, same_shapes, usable
from kernelagent.sandbox.judge.reference import Reference
from kernelagent.sandbox.judge.refusal import Stop, refusal
from kernelagent.sandbox.verdict import Accuracy
from kernelagent.sandbox.worker.weights import State, gather


class Checks:
    def __init__(
        self, reference: Reference, dossier: Dossier, hardware: Hardware, arena: Arena, defendant: Defendant, seed: int
    ) -> None:
        self.reference, self.dossier, self.hardware = reference, dossier, hardware
        self.arena, self.defendant, self.seed = arena, defendant, seed
        self.variant = "own"
        """The kind of input in use."""
        self._nearest: Finding | None = None
        self._bounds: dict[str, Distance] = {}
        self._homeless: list[str] = []

    @property
    def accuracy(self) -> Accuracy | None:
        if self._nearest is None:
            return None
        return Accuracy(
            error=self._nearest.error.l2,
            allowed=self._nearest.allowed.l2,
            truth="float64" if self.reference.has_float64 else "reference",
        )

    def run(self) -> None:
        """Loads the candidate, and raises `Stop` unless it is right on every kind of input."""
        self._homeless = self.defendant.load(gather(self.reference.model))
        faults: dict[str, str] = {}
        variants = self.dossier.preparation.variants
        for self.variant in variants:
            if fault := self._check_variant():
                faults[self.variant] = fault
                if self.variant == "own":
                    break
        if faults:
            cause = diagnosis.pattern(list(faults), [name for name in variants if name not in faults])
            raise refusal("wrong", " ".join(filter(None, [cause, faults.get("signed") or next(iter(faults.values()))])))

    def confirm(self, inputs: Inputs, actual: Outputs, eager: Outputs) -> None:
        """For a timed call: eager's output will do, unless they differ. Then the full rule decides."""
        precision = self.reference.settings.precision
        if all(
            distance(output, eager[name]).within(self._bounds.get(name) or bound(output.dtype, precision))
            for name, output in actual.items()
        ):
            return
        eager.clear()  # The truth needs the room.
        truth = self._truth(inputs, actual)
        if failure := self._first_failure(inputs, actual, truth):
            detail = diagnosis.mismatch(failure, actual[failure.name], truth[failure.name], self._where)
            raise refusal(
                "wrong",
                "Right in its first calls, but wrong in a later one: look for a race, or for state kept between calls. "
                + detail,
            )

    def answer(self, inputs: Inputs) -> Outputs | None:
        """Eager's; None if this draw of a variant lies outside the reference's domain."""
        if self.variant == "own":
            return self.reference.run(inputs)
        try:
            outputs = self.reference.run(inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # noqa: BLE001 - the task's own code
            return None
        return outputs if usable(outputs, self.dossier) else None

    @property
    def _where(self) -> str:
        return VARIANTS[self.variant].description

    def _check_variant(self) -> str | None:
        inputs = self.reference.sampler.draw(self.variant, derive(self.seed, "check", self.variant))
        if (eager := self.answer(inputs)) is None:
            return None
        like = {name: torch.empty_like(tensor, device="meta") for name, tensor in eager.items()}
        del eager
        actual = self._call(inputs, like)
        truth = self._truth(inputs, like)
        if not (failure := self._first_failure(inputs, actual, truth)):
            return None
        detail = diagnosis.mismatch(failure, actual[failure.name], truth[failure.name], self._where)
        del truth
        causes = self._causes(failure, inputs, actual) if self.variant == "own" else []
        return " ".join([*causes, detail])

    def _call(self, inputs: Inputs, like: Outputs) -> Outputs:
        if self.dossier.tight:
            self.hardware.release()
        calls = self.arena.plan([inputs], [like])
        self.arena.fill(calls, [inputs])
        testimony = self.defendant.take_turn(Turn(calls=calls, timed=False))
        return self.defendant.outputs(calls, [inputs], testimony.report)[0]

    def _truth(self, inputs: Inputs, like: Outputs) -> Outputs:
        if self.reference.has_float64:
            with suppress(torch.OutOfMemoryError):
                truth = self.reference.truth(inputs, like)
                # A shape that depends on the values may come out otherwise in float64.
                return truth if same_shapes(truth, like) else self.reference.run(inputs)
            self.reference.give_up_float64()
        return self.reference.truth(inputs, like)

    def _first_failure(self, inputs: Inputs, actual: Outputs, truth: Outputs) -> Finding | None:
        for finding in assess(self.reference, inputs, actual, truth, derive(self.seed, "jitter")):
            if not finding.passes:
                return finding
            if self.variant == "own":
                self._bounds.setdefault(finding.name, finding.allowed)
            if self._nearest is None or _nearness(finding) > _nearness(self._nearest):
                self._nearest = finding
        return None

    def _causes(self, failure: Finding, inputs: Inputs, actual: Outputs) -> list[str]:
        output = actual[failure.name]
        imprecise = diagnosis.low_precision(self.reference, failure, output)
        if failure.error.worst == float("inf") or self.dossier.tight:
            return [imprecise] if imprecise else []
        if self.reference.settings.mode == "train":
            self.reference.reseed(self.seed)  # Its running statistics have moved since the candidate got them.
        if mode := diagnosis.other_mode(self.reference, inputs, failure.name, output):
            return [mode]
        if self._homeless:
            names = ", ".join(self._homeless[:6])
            return [f"ModelNew has no place for the reference's {names}. Create its parameters as Model does."]
        if ignored := self._ignored_weights(inputs, {name: tensor.clone() for name, tensor in actual.items()}):
            return [
                f"It ignores {', '.join(ignored[:6])}. Weights are loaded after __init__ and are not at their "
                "initial values, so read or pack them in forward."
            ]
        return [imprecise] if imprecise else []

    def _ignored_weights(self, inputs: Inputs, actual: Outputs) -> list[str]:
        def rerun(state: State) -> Outputs:
            self.defendant.load(state)
            return self._call(inputs, actual)

        try:
            return diagnosis.ignored_weights(self.reference, inputs, actual, rerun)
        except Stop:
            return []  # It is wrong already; how it takes the experiment does not matter.


def _nearness(finding: Finding) -> float:
    return finding.error.l2 / finding.allowed.l2 if finding.allowed.l2 else -1
