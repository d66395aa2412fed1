"""Can a correct candidate take the reference's place in any program? One experiment for each property."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from kernelagent.sandbox.harness.protocol import Delayed
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.accuracy.domain import Guard
from kernelagent.sandbox.judge.checks.examiner import Examiner, unless_it_raises
from kernelagent.sandbox.judge.comparison import count_not_finite, distance, is_exact
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.sandbox.judge.qualify.qualified import on_meta, same_shapes
from kernelagent.schema.verdict import Property

_PLACES_TRIED = 4
"""For a NaN in each input, since a place may lie under a mask."""
_CAUSES: dict[Property, str] = {
    "stream": "called on another stream, its output is wrong. Launch everything on the current stream",
    "instances": "a second instance with other weights is wrong, or makes the first one so. Keep no weights in globals",
    "weights": (
        "its output is wrong once the weights have been changed in place, or moved. Read them anew in each call, and "
        "keep no copy, view or address of them"
    ),
}

_WHEN: dict[Property, str] = {
    "stream": "it is called on another stream",
    "instances": "a second instance is made",
    "weights": "its weights change",
    "nan": "an input holds a NaN",
    "function": "its operators are watched",
}


class DropIn:
    def __init__(self, examiner: Examiner, fatal: dict[Property, str]) -> None:
        """`fatal` are the experiments that an earlier worker did not survive, each with the cause."""
        self.lacks = {name: f"when {when}, it fails: {fatal[name]}" for name, when in _WHEN.items() if name in fatal}
        """With the cause of each. Whether it can be captured is found while it is timed."""
        self.under_test: Property | None = None
        """If the worker fails, this is what it lacks."""
        self._examiner, self._reference, self._worker = examiner, examiner.reference, examiner.worker
        self._numbers = itertools.count()

    def run(self, *, was_replayed: bool) -> None:
        """`was_replayed`: at every size a graph that was captured on another stream gave the right output."""
        self._examiner.variant = "own"
        self._test("nan", self._hidden_nan)
        if self._reference.terms.backward:
            self._test("function", self._is_no_function)
        if self._reference.device.type == "cuda" and not was_replayed:
            self._test("stream", self._ignores_the_stream)
        if any(gather(self._reference.model)):
            self._test("instances", self._instances_interfere)
            self._test("weights", self._keeps_weights)

    def start_afresh(self) -> None:
        """With the trial's own weights, in the reference and in a new instance."""
        self._reweigh(self._examiner.seed)
        self._worker.load(gather(self._reference.model), "in_place")  # A global may hold on to the old instance.
        self._worker.load(gather(self._reference.model))

    def _test(self, name: Property, experiment: Callable[[], str | bool]) -> None:
        if name not in self.lacks:
            self.under_test = name
            self._worker.renew()
            if found := experiment():
                self.lacks[name] = found if isinstance(found, str) else _CAUSES[name]
            self.under_test = None

    def _hidden_nan(self) -> str:
        for inputs in self._draws():
            terms, count = self._reference.terms, len(inputs.tensors)
            for index in [*sorted(self._reference.sampler.continuous), *terms.given(count)]:
                if name := self._output_that_hides_a_nan(inputs, inputs.tensors[index]):
                    return (
                        f"a NaN in {terms.title(index, count)} reaches the reference's {name}, and its own is finite. "
                        "fmaxf, fminf and `x > 0 ? x : 0` drop a NaN: write `x < 0 ? 0 : x`, and for a running "
                        "maximum `(x > m || x != x) ? x : m`"
                    )
        return ""

    def _output_that_hides_a_nan(self, inputs: Inputs, tensor: Tensor) -> str | None:
        chance, usual = random.Random(derive(self._examiner.seed, "nan")), self._reference.run(inputs)
        for _ in range(_PLACES_TRIED if tensor.numel() else 0):
            element = tensor[tuple(map(chance.randrange, tensor.shape))]
            with _set(element, math.nan):
                spoilt = self._answer(inputs, usual)
                reached = {name for name in spoilt if count_not_finite(spoilt[name]) > count_not_finite(usual[name])}
                del spoilt
                actual = self._examiner.call(inputs, on_meta(usual)) if reached else {}
            hidden = {name for name in reached if count_not_finite(actual[name]) <= count_not_finite(usual[name])}
            if reached and not hidden:
                return None
            if hidden and (names := hidden & self._moved_by(element, inputs, usual)):
                return min(names)
        return None

    def _moved_by(self, element: Tensor, inputs: Inputs, usual: Outputs) -> set[str]:
        """The outputs that a finite change of this element moves, by more than two calls differ."""
        noise = {name: distance(tensor, usual[name]).worst for name, tensor in self._reference.run(inputs).items()}
        value, moved = float(element), set()
        for other in (value / 2, value + 100 * (abs(value) + 1), value - 100 * (abs(value) + 1)):
            with _set(element, other):
                outputs = self._answer(inputs, usual)
                moved |= {name for name in outputs if distance(outputs[name], usual[name]).worst > 4 * noise[name]}
        return moved

    def _answer(self, inputs: Inputs, like: Outputs) -> Outputs:
        """The reference's floating outputs; none if these values lie outside its domain."""
        with Guard():
            outputs = unless_it_raises(lambda: self._reference.run(inputs)) or {}
        return {n: tensor for n, tensor in outputs.items() if same_shapes(outputs, like) and not is_exact(tensor.dtype)}

    def _ignores_the_stream(self) -> bool:
        """With the caller's stream held up, a launch elsewhere reads too early; with the default one, it ends late."""
        return self._is_wrong("caller") or self._is_wrong("default")

    def _instances_interfere(self) -> bool:
        seed = derive(self._examiner.seed, "second")
        self._reweigh(seed)
        self._worker.load(gather(self._reference.model), "beside")
        is_second_wrong = self._is_wrong()
        self._worker.rearrange("drop_second")
        self._reweigh(self._examiner.seed)
        return is_second_wrong or self._is_wrong()

    def _keeps_weights(self) -> bool:
        self._reweigh(derive(self._examiner.seed, "changed"))
        self._worker.load(gather(self._reference.model), "in_place")
        if self._is_wrong():
            return True
        self._worker.rearrange("move_weights")
        return self._is_wrong()

    def _reweigh(self, seed: int) -> None:
        self._reference.reseed(seed)
        self._examiner.usual.clear()

    def _is_wrong(self, delayed: Delayed | None = None) -> bool:
        """At any listed size."""
        for inputs in self._draws():
            eager = self._reference.run(inputs)
            if self._examiner.failure_beside(inputs, self._examiner.call(inputs, on_meta(eager), delayed), eager):
                return True
        return False

    def _is_no_function(self) -> str:
        for inputs in self._draws():
            self._examiner.arena.fill(calls := self._examiner.arena.plan([inputs], [{}]), [inputs])
            if cause := self._worker.inspect(calls[0]):
                return (
                    "its forward must be one torch.autograd.Function of the inputs and weights themselves, which saves "
                    f"tensors through save_for_backward alone, but {cause}. Do every view and cast inside it"
                )
        return ""

    def _draws(self) -> Iterator[Inputs]:
        for task_size in self._examiner.qualified.task_sizes:
            self._examiner.size = task_size.size
            seed = derive(self._examiner.seed, "drop-in", next(self._numbers))
            yield self._reference.sampler.draw("own", seed, task_size.size)


@contextmanager
def _set(element: Tensor, value: float) -> Iterator[None]:
    before = element.clone()
    element.fill_(value if math.isnan(value) else max(-6e4, min(6e4, value)))  # What float16 holds.
    try:
        yield
    finally:
        element.copy_(before)
