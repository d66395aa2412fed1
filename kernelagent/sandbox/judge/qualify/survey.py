"""How much of the range between the listed sizes can be promised? Found by running the reference there."""

import math
import random

from kernelagent.sandbox.judge.inputs.sampler import SEED
from kernelagent.sandbox.judge.inputs.sizes import Range, named, product
from kernelagent.sandbox.judge.qualify.forms import Sample, fit_forms
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask, Unlisted, input_values, output_values
from kernelagent.sandbox.judge.qualify.steps import NO_ROOM, Steps
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.profile import Size

_GROWTH = 4
"""How many times the largest listed size a corner may be."""
_SMALL_BYTES = {"cpu": 4 << 20, "cuda": 256 << 20}
"""A call whose inputs and outputs take less is quick to check, however much larger than the listed ones it is."""
_MOST_DEATHS = 6
_STEP = "the size "


class Survey:
    def __init__(self, reference: Reference, qualified: QualifiedTask, steps: Steps, memory_bytes: int) -> None:
        self._reference, self._qualified, self._steps, self._memory_bytes = reference, qualified, steps, memory_bytes
        self._range = Range(reference.sizes)
        self._found = Unlisted(self._range)
        self._samples = [Sample(each.size, each.inputs + each.returned) for each in qualified.task_sizes]
        self._causes: list[str] = []
        self._deaths = sum(step.startswith(_STEP) for step in steps.deadly)

    def run(self, *, cautious: bool) -> None:
        """Fills in the qualified."""
        self._bound(self._affordable_growth())
        for keyword, span in self._range.spans.items():
            span.step = self._step(keyword) if span.low < span.high else 1
        self._causes.clear()
        self._found.failing.clear()
        chance = random.Random(SEED)
        self._try(self._range.corners(chance))
        if NO_ROOM in self._causes:
            self._bound(1)
            self._try(self._range.corners(chance))
        self._try(self._range.draws(chance))
        self._found.vetted = [size for size in self._found.vetted if size in self._range]
        self._found.cautious = cautious or self._deaths > 0
        self._record()

    def _affordable_growth(self) -> int:
        """A power of two. Unless it is 1, the largest corner leaves three quarters of the device free."""
        task_sizes = self._qualified.task_sizes
        small = _SMALL_BYTES[self._reference.device.type] // max(
            1, *(c.input_bytes + c.output_bytes for c in task_sizes)
        )
        weights = 3 * self._qualified.weight_bytes
        room = (self._memory_bytes // 4 - weights) // max(
            1, *(task_size.needed_bytes - weights for task_size in task_sizes)
        )
        return 1 << (max(1, min(max(_GROWTH, small), room)).bit_length() - 1)

    def _bound(self, growth: int) -> None:
        most = growth * max(map(product, self._range.listed))
        self._range.max_product = most if most < math.prod(span.high for span in self._range.spans.values()) else None

    def _step(self, keyword: str) -> int:
        """More than 1 if the reference needs a multiple, as of a patch or a head."""
        start = min(self._range.listed, key=lambda size: (size[keyword], product(size)))
        values = [size[keyword] for size in self._range.listed]
        common = math.gcd(*values)
        divisors = [step for step in range(1, min(common, 4096) + 1) if common % step == 0]
        steps = [*divisors, math.gcd(*(value - start[keyword] for value in values))]
        return next((step for step in steps if self._works(start | {keyword: start[keyword] + step})), 1)

    def _try(self, sizes: list[Size]) -> None:
        for size in sizes:
            self._works(size)

    def _works(self, size: Size) -> bool:
        if size in self._range.listed or size in self._found.vetted:
            return True
        if size in self._found.failing or self._deaths >= _MOST_DEATHS:
            return False
        cause = self._steps.failure(_STEP + named(size), lambda: self._probe(size))
        (self._found.vetted if cause is None else self._found.failing).append(size)
        self._causes += [] if cause is None else [cause]
        return cause is None

    def _probe(self, size: Size) -> None:
        inputs = self._reference.sampler.draw("own", SEED, size)
        if not self._qualified.like_listed(inputs):
            raise Unfit("get_inputs returns other kinds of arguments")
        outputs = self._reference.run(inputs)
        if not self._qualified.usable(outputs):
            raise Unfit("its output is not finite")
        self._qualified.note_untimed(inputs, outputs)
        self._samples.append(
            Sample(size, input_values(inputs, self._reference.sampler.changing) + output_values(outputs))
        )

    def _record(self) -> None:
        facts, notes, found = self._qualified.preparation, self._steps.notes, self._found
        self._qualified.unlisted = found
        facts.spans, facts.max_product = self._range.spans, self._range.max_product
        facts.forms = fit_forms(self._samples)
        if facts.max_product:
            notes.append(
                f"Checked only where {' * '.join(facts.spans)} is at most {facts.max_product}, since the range's far "
                "corner is much larger than any listed size. List a larger size to cover more."
            )
        notes += [
            f"Checked only with {keyword} in steps of {span.step} from {span.low}: the reference fails in between."
            for keyword, span in facts.spans.items()
            if span.step > 1
        ]
        if found.failing:
            notes.append(
                f"Not checked at sizes where the reference fails, such as {named(found.failing[0])}: "
                f"{self._causes[0].rstrip('.')}."
            )
