"""Can any verdict on this task be trusted? Found out before a token is spent."""

from functools import partial

from kernelagent.sandbox.harness.buffer import lay_out
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.memory import peak_memory
from kernelagent.sandbox.harness.protocol import GRADIENT
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.accuracy.rule import own_errors
from kernelagent.sandbox.judge.comparison import alike, bound, count_not_finite, distance, scale_of
from kernelagent.sandbox.judge.inputs.sampler import SEED
from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.sandbox.judge.inputs.variants import VARIANTS
from kernelagent.sandbox.judge.qualify.admission import Admission
from kernelagent.sandbox.judge.qualify.qualified import (
    QualifiedTask,
    TaskSize,
    input_values,
    on_meta,
    output_values,
    same_shapes,
    tensor_values,
)
from kernelagent.sandbox.judge.qualify.sources import class_sources
from kernelagent.sandbox.judge.qualify.steps import Fatal, Steps
from kernelagent.sandbox.judge.qualify.survey import Survey
from kernelagent.sandbox.judge.qualify.terms import find_gradients, find_writes, tensor_names
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.reference.weights import batch_norms
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.profile import Size
from kernelagent.schema.verdict import Truth

GIB = 1 << 30


class Qualification:
    """What holds for the task as a whole is looked into at its largest listed size."""

    def __init__(self, reference: Reference, hardware: Hardware, steps: Steps) -> None:
        self.reference, self.hardware, self.steps = reference, hardware, steps
        self.qualified = QualifiedTask()
        self.facts = self.qualified.preparation
        self.facts.notes = steps.notes
        self.size: Size | None = None
        """The listed size that is being run for the first time, and so is to blame for a failure."""
        self._inputs = reference.sampler.kept

    def run(self, *, cautious: bool) -> QualifiedTask:
        own = self._walk_task_sizes()
        self._require_agreement(self._inputs(), own)
        self._make_sensitive(self._inputs(), own)
        del own
        admission = Admission(self.reference, self.qualified, self.steps)
        self.steps.failure("choices", lambda: admission.find_choices(self._inputs()))
        admission.admit_weights(self._inputs())
        self._try_variants(self.reference.run(self._inputs()))
        self._choose_truth()
        admission.admit_inputs(VARIANTS)
        self.facts.advice = {VARIANTS[name].description: VARIANTS[name].advice for name in self.facts.variants}
        if self.reference.sizes:
            Survey(self.reference, self.qualified, self.steps, self.hardware.memory_bytes).run(cautious=cautious)
        self.reference.forget_float64()
        self.hardware.release()
        self.steps.optional("sources", "The model is not shown the source of imported classes", self._find_sources)
        return self.qualified

    def admit_only(self, variant: str) -> None:
        """Enough for the reference's sampler to draw it, and for its step to be taken."""
        if not VARIANTS[variant].edited:
            self._find_terms()
            return
        self._walk_task_sizes()
        Admission(self.reference, self.qualified, self.steps).admit_inputs([variant])

    def _walk_task_sizes(self) -> Outputs:
        """Returns the outputs at the largest size."""
        sizes = self.reference.sizes or [{}]
        self._find_terms()
        stored, loose = gather(self.reference.model)
        self.facts.weights = tensor_values(stored)
        self.qualified.weight_bytes = lay_out([*stored.values(), *loose.values()], packed=True)[1]
        largest: Outputs = {}
        for self.size in sizes:
            own = self._add_task_size(self.size)
            largest = own if self.size == self.reference.sampler.size else largest
        self.size = None
        return largest

    def _find_terms(self) -> None:
        reference, terms, facts = self.reference, self.reference.terms, self.facts
        for self.size in reference.sizes or [{}]:
            self.steps.announce(None)
            names = tensor_names(self._inputs(self.size))
            find_writes(reference, self._inputs(self.size))
            if terms.mutable:
                reference.sampler.forget()
        self.size = None
        if reference.settings.backward:
            facts.saved = find_gradients(reference, self._inputs())
        reference.fix_terms()
        if terms.state or terms.backward:
            reference.sampler.forget()
        facts.written, facts.autocast = terms.state, terms.autocast
        facts.written_inputs = [name for name, index in names.items() if index in terms.mutable]
        facts.gradients, facts.upstream = [*terms.input_gradients, *terms.weight_gradients], terms.upstream

    def _add_task_size(self, size: Size) -> Outputs:
        inputs = self._inputs(size)
        with peak_memory(self.hardware.device) as peak:
            own = self.reference.run(inputs)
        task_size = TaskSize(
            size, input_values(inputs, self.reference.sampler.changing), output_values(own), on_meta(own)
        )
        self.qualified.task_sizes.append(task_size)
        if not self.qualified.like_listed(inputs):
            raise Unfit(
                f"get_inputs returns other arguments than at {named(self.qualified.task_sizes[0].size)}. Their number, "
                "types and ranks must be the same at every size. Write a task for each kind of call."
            )
        self.qualified.note_sizes(task_size, inputs, own)
        self._require_room(task_size, max(peak[0], task_size.output_bytes))
        bad = sum(map(count_not_finite, own.values()))
        if bad and bad == sum(tensor.numel() for tensor in own.values()):
            raise Unfit("The reference's output is all NaN or infinite on the task's own inputs.")
        self.qualified.has_infinities |= bad > 0
        return own

    def _require_room(self, task_size: TaskSize, peak: int) -> None:
        """The shared buffer, the judge's inputs, eager's kept output and a running baseline, and the worker's two."""
        inputs, outputs, weights = task_size.input_bytes, task_size.output_bytes, self.qualified.weight_bytes
        needed = max(inputs + outputs, weights) + inputs + 3 * outputs + peak + 3 * weights
        if needed > 0.95 * self.hardware.memory_bytes:
            raise Unfit(
                f"Judging this task takes about {needed / GIB:.1f} GiB ({inputs / GIB:.1f} of input, "
                f"{outputs / GIB:.1f} of output, {weights / GIB:.1f} of weights), and the device has "
                f"{self.hardware.memory_bytes / GIB:.1f}. Make the batch smaller, or use a larger device."
            )
        task_size.needed_bytes, task_size.tight = needed, needed > self.hardware.memory_bytes / 4

    def _require_agreement(self, inputs: Inputs, own: Outputs) -> None:
        again = self.reference.run(inputs)
        # With room for atomics in a half type.
        if not same_shapes(again, own) or any(
            distance(again[name], tensor).l2 > 4 * bound(tensor.dtype, "strict").l2
            for name, tensor in own.items()
            if not name.startswith(GRADIENT)
        ):
            settings = self.reference.settings
            remedy = "set its probability to 0" if settings.backward else "use --mode eval"
            cause = f"dropout: {remedy}" if settings.mode == "train" else "torch.rand in forward"
            raise Unfit(
                "The reference disagrees with itself: two calls on the same input give different outputs. "
                f"It keeps state between calls, or draws random numbers (such as {cause})."
            )

    def _make_sensitive(self, inputs: Inputs, own: Outputs) -> None:
        """If the output hardly depends on the input, hardly anything is checked."""
        if not batch_norms(self.reference.model):
            return
        other = self.reference.run(self.reference.sampler.draw("own", SEED + 1))
        if any(
            distance(other[name], tensor).l2 > 100 * bound(tensor.dtype, "strict").l2 for name, tensor in own.items()
        ):
            return
        self.reference.settles_statistics = True
        try:
            self.reference.reseed(SEED)
        except ValueError:  # One value a channel has no statistics.
            self.reference.settles_statistics = False

    def _try_variants(self, own: Outputs) -> None:
        """`own` is of the largest size."""
        sampler, moving = self.reference.sampler, list[str]()

        def attempt(name: str) -> None:
            moves = False
            for task_size in self.qualified.task_sizes:
                outputs = self._answer(name, task_size)
                if not moving and task_size.size == sampler.size:
                    moves = not (same_shapes(outputs, own) and alike(outputs, own))
                del outputs
            moving.extend([name] if moves else [])
            self.facts.variants.append(name)

        attempt("own")
        self.facts.skipped_variants = sampler.skipped
        for name in list(VARIANTS)[1:] if sampler.continuous else []:
            if name not in sampler.skipped and not VARIANTS[name].edited:
                self.steps.optional(name, f"Not checked on {VARIANTS[name].description}", partial(attempt, name))
        if not sampler.continuous and any(
            value.dtype.startswith(("float", "bfloat")) for value in self.qualified.task_sizes[0].inputs
        ):
            self.facts.notes.append(
                "Not checked on signed or scaled inputs, since the task's have few distinct values."
            )
        if not moving:
            raise Unfit("The reference gives the same output for every input, so a constant would pass as a kernel.")
        if moving != ["own"]:
            self.facts.notes.append("The task's own inputs hardly move its output, so only the variants check much.")

    def _answer(self, variant: str, task_size: TaskSize) -> Outputs:
        """Raises if the variant lies outside the reference's domain."""
        inputs = self.reference.sampler.draw(variant, SEED + 1, task_size.size)
        outputs = self.reference.run(inputs)
        if variant != "own" and not self.qualified.usable(outputs):
            raise Unfit("the reference's output is not finite")
        self.qualified.note_sizes(task_size, inputs, outputs)
        return outputs

    def _find_sources(self) -> None:
        self.facts.sources = class_sources(self.reference.model, partial(self.reference.run, self._inputs()))

    def _choose_truth(self) -> None:
        """float32 is tried for a half type even where float64 runs, since that may not fit beside a candidate."""
        reference, narrower = self.reference, list[Truth](["reference"])
        if any(dtype.itemsize <= 2 for dtype in reference.dtypes(self._inputs())):
            narrower[:0] = [] if self.steps.failure("float32", partial(self._try_truth, "float32")) else ["float32"]
        lesser = f"The truth is {'float32' if narrower[1:] else 'the reference itself'}, not float64"
        works = self.steps.optional("float64", lesser, partial(self._try_truth, "float64"))
        reference.truths = self.qualified.truths = ["float64", *narrower] if works else narrower
        reference.forget_float64()
        self.hardware.release()

    def _try_truth(self, wide: Truth) -> None:
        self.reference.forget_float64()
        inputs, self.reference.truths = self._inputs(), [wide]
        like = on_meta(self.reference.run(inputs))
        truth = self.reference.truth(inputs, like)
        if not same_shapes(truth, like):
            raise Unfit(f"its outputs have other shapes in {wide}")
        self.hardware.release()
        reference, errors = self.reference, own_errors(self.reference, inputs, truth, {}).errors
        noise = [name for name, own in errors.items() if reference.bound(like[name].dtype, *own).l2 >= 1]
        scales = sorted(scale_of(truth[name]).rms for name in truth if name.startswith(GRADIENT) and name not in noise)
        for name in noise:
            if not (name.startswith(GRADIENT) and scales):
                raise Fatal(
                    f"The reference's {name} is mostly rounding noise: it is off from {wide} by "
                    f"{errors[name].error.l2:.2g} of its own size, so a kernel that returned zeros would be as "
                    "accurate."
                )
        reference.least_scales = {name: scales[len(scales) // 2] for name in noise}
        reference.uses_tf32 |= any(own.uses_tf32 for name, own in errors.items() if name not in noise)
        self.facts.uses_tf32 = self.reference.uses_tf32
