"""Are the gradients right however a training loop goes about its two passes?

In these calls the upstream gradients reach the worker only once its forward passes have returned.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from kernelagent.sandbox.harness.apart import Apart
from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.protocol import GRADIENT, Passes, Terms, Turn
from kernelagent.sandbox.harness.step import disposable
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.sandbox.judge.refusal import during, refusal

Change = Callable[[Tensor], Tensor]

_TWO = (
    "with two forward passes before their backward passes, whose gradients add up in .grad. Save tensors through "
    "save_for_backward, return each gradient in a new tensor, and leave .grad alone"
)
_STRIDED = "when an upstream gradient is not contiguous, as after a transpose or a sum"


def check(examiner: Examiner) -> None:
    """Raises `Stop` unless it is right, at every listed size."""
    terms, examiner.variant = examiner.reference.terms, "own"
    for task_size in examiner.qualified.task_sizes if terms.backward else []:
        examiner.size = task_size.size
        examiner.worker.renew()
        for number, (when, passes, change) in enumerate(_cases(terms, random.Random(derive(examiner.seed, "frozen")))):
            inputs = _with_upstream(examiner.draw(task_size.size, "training", number), terms, change)
            for index, name in terms.given(len(inputs.tensors)).items():
                if name in passes.unused:
                    inputs.tensors[index].zero_()
            with during(f"It fails {when}. "):
                _check_case(examiner, inputs, passes)


def peak_bytes(examiner: Examiner) -> int:
    """Of a candidate that has been called before, so that it has made its workspaces."""
    examiner.variant, peaks = "own", []
    for task_size in examiner.qualified.task_sizes:
        if drawn := examiner.try_draw(task_size.size, "memory"):
            examiner.call(*drawn)
            peaks.append(examiner.worker.peak_bytes)
    return max(peaks, default=0)


def _cases(terms: Terms, chance: random.Random) -> Iterator[tuple[str, Passes, Change]]:
    yield "when the upstream gradient is made after forward has returned, as it is in training", Passes(), torch.detach
    yield _STRIDED, Passes(), _scattered
    yield _STRIDED, Passes(), lambda tensor: footprint(tensor)[:1].sum().expand(tensor.shape)
    yield _TWO, Passes(other="after"), torch.detach
    yield _TWO, Passes(other="before"), torch.detach
    inputs, weights = list(terms.input_gradients), terms.weight_gradients
    half = chance.sample(inputs + weights, len(inputs + weights) // 2)
    for frozen in dict.fromkeys(map(tuple, filter(None, [weights, inputs, half, inputs + weights]))):
        when = f"when no gradient is needed for {', '.join(frozen)[:200]}"
        yield when, Passes(frozen=[GRADIENT + name for name in frozen]), torch.detach
    for name in terms.upstream[:4] if terms.upstream[1:] else []:
        yield f"when the loss does not depend on {name}", Passes(unused=[name]), torch.detach


def _check_case(examiner: Examiner, inputs: Inputs, passes: Passes) -> None:
    reference, other = examiner.reference, None
    eager = reference.run(inputs)
    if passes.other:
        # Its gradients are zeros, so the sum has the truth of one call.
        other = _with_upstream(examiner.draw(inputs.size, "other"), reference.terms, torch.zeros_like)
        if not _suits_the_reference(examiner, inputs, passes, other, eager):
            return
    actual = _call(examiner, inputs, passes, other, {name: eager[name] for name in eager if name not in passes.frozen})
    # Under an upstream gradient that is one number, a softmax's own is zero but for rounding.
    if failure := examiner.failure_beside(inputs, actual, eager, edited=True):
        raise refusal("wrong", failure.detail)


def _suits_the_reference(examiner: Examiner, inputs: Inputs, passes: Passes, other: Inputs, eager: Outputs) -> bool:
    """Two calls may not fit in memory, and the second may write to state that the first has saved."""
    reference = examiner.reference
    with suppress(RuntimeError):
        apart = Apart(reference.step, passes, disposable(other, reference.terms), lambda: None)
        return examiner.agrees(inputs, reference.run(inputs, apart), eager)
    return False


def _call(examiner: Examiner, inputs: Inputs, passes: Passes, other: Inputs | None, like: Outputs) -> Outputs:
    arena, terms, batch = examiner.arena, examiner.reference.terms, [inputs, other] if other else [inputs]
    if examiner.qualified.tight:
        examiner.hardware.release()
    calls = arena.plan(batch, [like, {}][: len(batch)])
    arena.fill(calls, [_with_upstream(each, terms, _decoy) for each in batch])

    def give_upstream() -> None:
        for call, each in zip(calls, batch, strict=True):
            for index in terms.given(len(each.tensors)):
                arena.buffer.write(call.inputs[index], each.tensors[index])
        examiner.hardware.synchronize()

    turn = Turn(calls=calls[:1], timed=False, passes=passes, other=calls[1] if other else None)
    return examiner.worker.outputs(turn.calls, [inputs], examiner.worker.take_turn(turn, give_upstream).report)[0]


def _with_upstream(inputs: Inputs, terms: Terms, change: Change) -> Inputs:
    given = terms.given(len(inputs.tensors))
    return inputs.map(lambda index, tensor: change(tensor) if index in given else tensor)


def _scattered(tensor: Tensor) -> Tensor:
    """With its axes in reverse order, a gap after each element, and a start that is not aligned."""
    axes = list(reversed(range(tensor.dim())))
    return tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1].permute(axes).copy_(tensor)


def _decoy(tensor: Tensor) -> Tensor:
    footprint(decoy := exact_copy(tensor)).normal_()
    return decoy
