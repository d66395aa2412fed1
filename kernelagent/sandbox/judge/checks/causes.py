"""Which experiments are worth making on a wrong candidate? Each loads a new instance of it, so they come last."""

from contextlib import suppress
from dataclasses import dataclass

from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import State, gather
from kernelagent.sandbox.judge.accuracy.rule import Finding
from kernelagent.sandbox.judge.checks import diagnosis
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.sandbox.judge.refusal import Stop
from kernelagent.schema.profile import Size


@dataclass
class Causes:
    examiner: Examiner
    inputs: Inputs
    """On which it was wrong."""
    like: Outputs

    def of_a_first_call(self, failure: Finding, actual: Outputs, homeless: list[str]) -> str:
        reference, output = self.examiner.reference, actual[failure.name]
        imprecise = diagnosis.low_precision(reference, failure, output) or ""
        if self.examiner.qualified.tight:
            return imprecise
        if failure.error.worst == float("inf"):
            return self._of_scales() or imprecise
        if mode := diagnosis.other_mode(reference, self.inputs, failure.name, output):
            return mode
        if homeless:
            names = ", ".join(homeless[:6])
            return f"ModelNew has no place for the reference's {names}. Create and name them as Model does."
        with suppress(Stop):
            kept = {name: tensor.clone() for name, tensor in actual.items()}
            if failure.name.startswith("output") and (
                ignored := diagnosis.ignored_weights(reference, self.inputs, kept, self._rerun)
            ):
                return (
                    f"It ignores {', '.join(ignored[:6])}. Weights are loaded after __init__ and are not at their "
                    "initial values, so read them in forward."
                )
        return self._of_scales() or imprecise

    def _of_scales(self) -> str | None:
        reference = self.examiner.reference
        if any(reference.scales.admitted.values()):
            with suppress(Stop), reference.scales_unvaried(self.examiner.seed):
                if self._is_right_anew():
                    return diagnosis.OF_SCALES
        return None

    def of_a_new_size(self, before: Size) -> str:
        with suppress(Stop):
            if self._is_right_anew():
                return (
                    f"A new instance is right at this size, so state from earlier calls (the last at {named(before)}) "
                    "is the cause: look for a workspace, a shape or a graph that was kept for another size."
                )
        return f"It was right at {named(before)}."

    def of_a_later_call(self) -> str:
        with suppress(Stop):
            if not self._is_right_anew():
                return "Right on most draws of the inputs, but wrong on a rare one, and a new instance is too."
        return "Right in its first calls, but wrong in a later one: look for a race, or for state kept between calls."

    def _rerun(self, state: State) -> Outputs:
        """Calls a new instance with these weights. If that raises `Stop`, the experiment shows nothing."""
        self.examiner.worker.load(state)
        return self.examiner.call(self.inputs, self.like)

    def _is_right_anew(self) -> bool:
        examiner = self.examiner
        again = self._rerun(gather(examiner.reference.model))
        return not examiner.failure(self.inputs, again, examiner.truth(self.inputs, self.like))
