"""Which experiments are worth making on a wrong candidate? Each loads a new instance of it, so they come last."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import State, gather
from kernelagent.sandbox.judge.accuracy.rule import Finding
from kernelagent.sandbox.judge.checks import diagnosis
from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Stop
from kernelagent.schema.profile import Size


@dataclass
class Causes:
    reference: Reference
    inputs: Inputs
    """On which it was wrong."""
    rerun: Callable[[State], Outputs]
    """Calls a new instance with these weights on the inputs. If that raises `Stop`, the experiment shows nothing."""
    is_right: Callable[[Outputs], bool]

    def of_a_first_call(self, failure: Finding, actual: Outputs, homeless: list[str], seed: int, *, tight: bool) -> str:
        reference, output = self.reference, actual[failure.name]
        imprecise = diagnosis.low_precision(reference, failure, output) or ""
        if tight:
            return imprecise
        if failure.error.worst == float("inf"):
            return self._of_scales(seed) or imprecise
        if mode := diagnosis.other_mode(reference, self.inputs, failure.name, output):
            return mode
        if homeless:
            names = ", ".join(homeless[:6])
            return f"ModelNew has no place for the reference's {names}. Create and name them as Model does."
        if not failure.name.startswith("output"):
            return imprecise
        with suppress(Stop):
            kept = {name: tensor.clone() for name, tensor in actual.items()}
            if ignored := diagnosis.ignored_weights(reference, self.inputs, kept, self.rerun):
                return (
                    f"It ignores {', '.join(ignored[:6])}. Weights are loaded after __init__ and are not at their "
                    "initial values, so read them in forward."
                )
        return self._of_scales(seed) or imprecise

    def _of_scales(self, seed: int) -> str | None:
        if any(self.reference.scales.admitted.values()):
            with suppress(Stop), self.reference.scales_unvaried(seed):
                if self.is_right(self.rerun(gather(self.reference.model))):
                    return diagnosis.OF_SCALES
        return None

    def of_a_new_size(self, before: Size) -> str:
        with suppress(Stop):
            if self.is_right(self.rerun(gather(self.reference.model))):
                return (
                    f"A new instance is right at this size, so state from earlier calls (the last at {named(before)}) "
                    "is the cause: look for a workspace, a shape or a graph that was kept for another size."
                )
        return f"It was right at {named(before)}."

    def of_a_later_call(self) -> str:
        with suppress(Stop):
            if not self.is_right(self.rerun(gather(self.reference.model))):
                return "Right on most draws of the inputs, but wrong on a rare one, and a new instance is too."
        return "Right in its first calls, but wrong in a later one: look for a race, or for state kept between calls."
