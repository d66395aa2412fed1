"""Is the candidate right on every kind of input? One call on each, at each listed size."""

from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.checks import diagnosis, lone_scales
from kernelagent.sandbox.judge.checks.causes import Causes
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.inputs.sizes import product
from kernelagent.sandbox.judge.inputs.variants import VARIANTS
from kernelagent.sandbox.judge.refusal import during, refusal
from kernelagent.schema.profile import Size

_REDRAWS = 3
"""An edit that the reference took in qualification may leave its domain on another draw."""


class Checks:
    def __init__(self, examiner: Examiner) -> None:
        self.examiner = examiner
        self._reference, self._worker = examiner.reference, examiner.worker
        self._variants = examiner.qualified.preparation.variants
        self._size_before: Size | None = None
        """That of the call before, if it was another."""
        self._homeless: list[str] = []

    def run(self) -> None:
        """Loads the candidate, and raises `Stop` unless it is right."""
        examiner = self.examiner
        # The smallest first, so that a workspace that is sized on the first call shows.
        sizes = sorted((task_size.size for task_size in examiner.qualified.task_sizes), key=product)
        of_scales = lone_scales.failure(examiner, sizes[0]) if self._reference.scales.lone else None
        self._homeless = self._worker.load(gather(self._reference.model))
        for number, size in enumerate(sizes):
            if number:
                self._worker.renew()
            self._check_variants(size)
        if of_scales:  # Told last, since any other fault shows there too.
            examiner.variant, examiner.size = "own", sizes[0]
            raise refusal("wrong", f"{diagnosis.OF_SCALES} {of_scales.detail}")

    def check_size(self, size: Size, *, outliers: bool = True) -> bool:
        """Raises `Stop` if it is wrong. False if the reference has no answer at this size."""
        self._worker.renew()
        if not (self._check_once("signed", size) or self._check_once("own", size)):
            return False
        if outliers:
            self._check_once("outliers", size)
        return True

    def _check_once(self, variant: str, size: Size) -> bool:
        if variant not in self._variants:
            return False
        self.examiner.variant = variant
        if (drawn := self.examiner.try_draw(size)) is None or not self.examiner.arena.fits(*drawn):
            return False
        self._move_to(size)
        if fault := self._fault(*drawn):
            raise refusal("wrong", fault)
        return True

    def _move_to(self, size: Size) -> None:
        self._size_before = None if size == self.examiner.size else self.examiner.size
        self.examiner.size = size

    def _check_variants(self, size: Size) -> None:
        self._move_to(size)
        faults: dict[str, str] = {}
        for variant in self._variants:
            if fault := self._check_variant(variant, size):
                faults[variant] = fault
                if variant == "own":
                    break
            self._size_before = None
        if faults:
            cause = diagnosis.pattern(list(faults), [name for name in self._variants if name not in faults])
            raise refusal("wrong", " ".join(filter(None, [cause, faults.get("signed") or next(iter(faults.values()))])))

    def _check_variant(self, variant: str, size: Size) -> str | None:
        self.examiner.variant = variant
        faults = (self._check_call(size, call) for call in range(self._reference.sampler.calls(variant, size)))
        return next(filter(None, faults), None)

    def _check_call(self, size: Size, call: int) -> str | None:
        examiner = self.examiner
        for again in range(_REDRAWS if VARIANTS[examiner.variant].edited else 1):
            inputs = examiner.draw(size, *[again] * again, call=call)
            if (like := examiner.expect(inputs, sure=examiner.variant == "own")) is not None:
                return self._fault(inputs, like)
        return None

    def _fault(self, inputs: Inputs, like: Outputs) -> str | None:
        examiner, variant = self.examiner, VARIANTS[self.examiner.variant]
        with during(f"On {variant.description}: " * variant.edited):
            actual = examiner.call(inputs, like)
        truth = examiner.truth(inputs, like)
        if examiner.variant == "own":
            examiner.note_ordinary(inputs, truth)
        # Elsewhere a wide bound has other causes: large values, or the error at another size.
        thorough = not variant.may_be_large and inputs.size == self._reference.sampler.size
        if not (failure := examiner.failure(inputs, actual, truth, thorough=thorough)):
            return None
        del truth
        causes, cause = Causes(examiner, inputs, like), ""
        if self._size_before:
            cause = causes.of_a_new_size(self._size_before)
        elif examiner.variant == "own" and failure.finding:
            cause = causes.of_a_first_call(failure.finding, actual, self._homeless)
        return f"{cause} {failure.detail}".lstrip()
