"""Does an output share memory where the reference's does not?"""

from kernelagent.sandbox.harness.aliasing import aliases
from kernelagent.sandbox.harness.step import afresh, disposable
from kernelagent.sandbox.harness.values import Inputs, flatten
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import refusal


class Aliases:
    """At one size. The reference is asked only once a candidate shows any."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._allowed: set[tuple[str, str]] = set()

    def check(self, found: list[tuple[str, str]], inputs: Inputs) -> None:
        if not set(found) <= self._allowed:
            self._allowed |= self._of_the_reference(inputs)
        if forbidden := set(found) - self._allowed:
            name, other = min(forbidden)
            raise refusal(
                "rejected",
                f"Its {name:.200} shares memory with {other:.200}, and the reference's does not, so a caller who "
                "writes to one changes the other. Return a tensor of its own.",
            )

    def _of_the_reference(self, inputs: Inputs) -> set[tuple[str, str]]:
        reference, own = self._reference, disposable(inputs, self._reference.terms)
        weights = [tensor for part in gather(reference.model) for tensor in part.values()]
        with afresh(reference.step, inputs) as call:
            earlier = flatten(call(), reference.device)
        with reference.step.on(own) as call:
            outputs = flatten(call(), reference.device)
        return set(aliases(outputs, own.tensors, reference.terms, weights, earlier))
