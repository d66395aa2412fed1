"""Which edited inputs, and which signed weights, lie in the reference's domain? Found by running it on them."""

from collections.abc import Callable, Iterable
from functools import cache, partial

from kernelagent.sandbox.harness.buffer import lay_out
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.accuracy.choices import Leaning, Usage
from kernelagent.sandbox.judge.accuracy.domain import Guard
from kernelagent.sandbox.judge.comparison import alike, is_exact
from kernelagent.sandbox.judge.inputs.proposals import Draw, Option, Probes, Proposals
from kernelagent.sandbox.judge.inputs.sampler import SEED
from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.sandbox.judge.inputs.variants import VARIANTS, WEIGHTS, Variant
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask, TaskSize
from kernelagent.sandbox.judge.qualify.steps import Steps, briefly
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Unfit

_MOST_TRIES = 24
"""Of sets of weights."""


class Admission:
    def __init__(self, reference: Reference, qualified: QualifiedTask, steps: Steps) -> None:
        self._reference, self._qualified, self._steps = reference, qualified, steps
        self._sampler = reference.sampler
        self._proposals: dict[str, Proposals] = {}
        self._cause = ""
        """Of the last refusal."""

    def find_choices(self, inputs: Inputs) -> None:
        with (usage := Usage()):
            usage.see(outputs := self._reference.run(inputs))
        self._reference.choices = usage.kinds
        self._reference.unordered = {name: usage.unordered[t] for name, t in outputs.items() if t in usage.unordered}

    def admit_weights(self, inputs: Inputs) -> None:
        """A variance must stay positive and a divisor nonzero, which costs the other weights nothing."""
        reference = self._reference
        kinds = {kind: reference.scales.of(kind) for kind in WEIGHTS if kind not in self._sampler.skipped}
        if not any(kinds.values()):
            return
        other = self._sampler.draw("own", SEED + 1)
        moved = not alike(reference.run(inputs), reference.run(other))
        settled = self._passes(lambda: self._require_settled(inputs, reference.run))

        def attempt() -> None:
            with Guard():
                outputs, others = self._answer(inputs), self._answer(other)
            if moved and alike(outputs, others):
                raise Unfit("the reference's output no longer depends on its input")
            if settled:
                self._require_settled(inputs, reference.run)

        def works(kind: str, names: list[str]) -> bool:
            reference.scales.admitted[kind] = names
            reference.reseed(SEED)
            if not self._passes(attempt):
                return False
            with reference.lone_scales_changed(kind):
                return kind not in reference.scales.lone or self._passes(attempt)

        def admit(kind: str) -> None:
            reference.scales.admitted[kind] = admitted = _largest_set(kinds[kind], partial(works, kind))
            if left := [name for name in kinds[kind] if name not in admitted]:
                reference.reseed(SEED)
                self._steps.notes.append(f"Not checked with {WEIGHTS[kind]} in {', '.join(left[:4])}: {self._cause}.")

        for kind in filter(kinds.get, kinds):
            if not self._steps.optional(kind, f"Not checked with {WEIGHTS[kind]}", partial(admit, kind)):
                reference.scales.admitted.pop(kind, None)
                reference.reseed(SEED)

    def admit_inputs(self, names: Iterable[str]) -> None:
        for name in names:
            if (variant := VARIANTS[name]).draws and name not in self._sampler.skipped:
                admit = partial(self._admit, name, variant.draws)
                self._steps.optional(name, f"Not checked on {variant.description}", admit)

    def _admit(self, name: str, propose: Callable[[Proposals], list[Draw]]) -> None:
        variant, found, proposed = VARIANTS[name], {}, False
        for task_size in self._qualified.task_sizes:
            self._steps.announce(name)
            draws = [draw for draw in propose(self._proposals_at(task_size)) if draw]
            taken = [self._taken(draw, partial(self._try, variant, task_size)) for draw in draws]
            found[named(task_size.size)], proposed = [edits for edits in taken if edits], proposed or bool(draws)
        if any(found.values()):
            self._sampler.edits[name] = found
            self._qualified.preparation.variants.append(name)
        elif proposed and not variant.masked:
            raise Unfit(self._cause)

    def _proposals_at(self, task_size: TaskSize) -> Proposals:
        @cache
        def constants() -> list[int]:
            own = self._sampler.kept(task_size.size)
            with (guard := Guard()):
                self._reference.run(own)
            return guard.constants

        def runs(option: Option) -> bool:
            return self._passes(lambda: self._run(option, task_size, Guard(), bounded=True))

        def takes(option: Option) -> bool:
            return self._passes(lambda: self._require_usable(self._run(option, task_size, Guard(), bounded=True)[1]))

        if (key := named(task_size.size)) not in self._proposals:
            sampler, own, terms = self._sampler, self._sampler.kept(task_size.size), self._reference.terms
            weights = [tensor for part in gather(self._reference.model) for tensor in part.values()]
            carried, given = terms.carried(len(own.tensors)), terms.given(len(own.tensors))
            # Of the step's other tensors only a cache's length is edited.
            counters = {
                i for i, name in carried.items() if is_exact(own.tensors[i].dtype) and "num_batches" not in name
            }
            own = own.map(
                lambda index, tensor: tensor.new_empty(0) if index in {*carried, *given} - counters else tensor
            )
            self._proposals[key] = Proposals(
                own,
                weights,
                sampler.continuous,
                sampler.plain,
                counters,
                sampler.skipped,
                Probes(constants, runs, takes),
            )
        return self._proposals[key]

    def _taken(self, draw: Draw, attempt: Callable[[Option], None]) -> Option:
        """The first option of each tensor that goes with those before, so that one refusal drops nothing else."""
        taken = [edit for ladder in draw for edit in ladder[0]]
        if len(draw) > 1 and self._passes(partial(attempt, taken)):
            return taken
        taken = []
        for ladder in draw:
            taken += next((option for option in ladder if self._passes(partial(attempt, taken + option))), [])
        return taken

    def _try(self, variant: Variant, task_size: TaskSize, option: Option) -> None:
        guard = Guard(ordered_writes=variant.discrete, finite_products=variant.masked)
        inputs, outputs = self._run(option, task_size, guard, bounded=variant.counts)
        self._require_usable(outputs, masked=variant.masked)
        self._require_settled(inputs, self._reference.truth)
        self._qualified.note_sizes(task_size, inputs, outputs)

    def _run(self, option: Option, task_size: TaskSize, guard: Guard, *, bounded: bool) -> tuple[Inputs, Outputs]:
        inputs = self._sampler.edited(self._sampler.kept(task_size.size), option, SEED)
        with guard:
            outputs = self._reference.run(inputs)
        if bounded and lay_out(outputs.values(), packed=True)[1] > 2 * task_size.output_bytes + (1 << 20):
            raise Unfit("the reference's output grows too large")
        return inputs, outputs

    def _answer(self, inputs: Inputs) -> Outputs:
        outputs = self._reference.run(inputs)
        self._require_usable(outputs)
        return outputs

    def _require_usable(self, outputs: Outputs, *, masked: bool = False) -> None:
        if not self._qualified.usable(outputs, masked=masked):
            raise Unfit("the reference's output is not finite")

    def _require_settled(self, inputs: Inputs, run: Callable[[Inputs], Outputs]) -> None:
        """An open tie must change no output, other than indices, of which every right answer can be told."""
        if "open" not in self._reference.choices:
            return
        with Leaning(1) as leaning:
            first = run(inputs)
        with Leaning(-1):
            last = run(inputs)
        if not all(leaning.made(first[name]) or alike({name: first[name]}, {name: last[name]}) for name in first):
            raise Unfit("PyTorch leaves the result open, since it promises no order among equal values")

    def _passes(self, attempt: Callable[[], object]) -> bool:
        try:
            attempt()
        except Exception as error:  # noqa: BLE001 - the task's own code
            self._cause = briefly(error).rstrip(".")
            return False
        return True


def _largest_set(names: list[str], works: Callable[[list[str]], bool]) -> list[str]:
    """By halving those that fail."""
    kept: list[str] = []
    pending = [names]
    for _ in range(_MOST_TRIES):
        if not pending:
            break
        if works(kept + (some := pending.pop(0))):
            kept += some
        elif len(some) > 1:
            pending += [some[: len(some) // 2], some[len(some) // 2 :]]
    return kept
