"""Is the candidate right on the user's own tensors?

These checks come last. Once the candidate has seen the tensors, whatever it says, prints, returns or asks to have
built could carry their values to the LLM. So from then on the verdict is made of fixed sentences only.
"""

import torch

from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.protocol import NeedsBuild, Ruling
from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.checks.checks import Checks
from kernelagent.sandbox.judge.checks.examiner import Examiner, unless_it_raises
from kernelagent.sandbox.judge.comparison import is_finite
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.sandbox.judge.inputs.sizes import distinct
from kernelagent.sandbox.judge.qualify.user_data import UserTensors, on_device
from kernelagent.sandbox.judge.refusal import Stop, refusal
from kernelagent.schema.verdict import Status

_FAULTS: dict[Status, str] = {
    "wrong": "its output is wrong",
    "timeout": "it runs out of time",
    "rejected": "it breaks the contract",
}
_ADVICE = (
    "The details are withheld, since those tensors are private. Real tensors have outliers, exact zeros, repeated "
    "values and channels of very different scales, so look for overflow, cancellation and assumptions on the values."
)
_ADVICE_ON_WEIGHTS = " The weights went to a second instance, so nothing derived from weights may be kept in a global."


def check(checks: Checks, data: UserTensors) -> None:
    if not data.description:
        return
    examiner = checks.examiner
    # On random values first, so that a fault of the size alone is told in full, and its builds are made.
    for size in distinct([call.size for call in data.calls if call.size and call.size not in examiner.reference.sizes]):
        checks.check_size(size)
    examiner.size, examiner.variant = None, "own"
    try:
        _check_exposed(examiner, data)
    except Stop as stop:
        raise _withheld(stop.outcome, data) from None
    finally:
        examiner.variant = "own"


def _check_exposed(examiner: Examiner, data: UserTensors) -> None:
    reference = examiner.reference
    if data.weights:
        data.put_weights(reference)
        examiner.usual.clear()
        examiner.worker.renew()
        examiner.worker.load(gather(reference.model))
        for task_size in examiner.qualified.task_sizes:
            for examiner.variant in [
                name for name in ("signed", "own") if name in examiner.qualified.preparation.variants
            ]:
                inputs = reference.sampler.draw(examiner.variant, derive(examiner.seed, "private"), task_size.size)
                if _is_wrong(examiner, inputs):
                    raise refusal("wrong", "")
    for call in data.calls:
        examiner.worker.renew()
        if _is_wrong(examiner, on_device(call, reference.device)):
            raise refusal("wrong", "")


def _is_wrong(examiner: Examiner, inputs: Inputs) -> bool:
    """Where the reference gives NaN, any value will do.

    A NaN among the inputs may spread further than in the reference, though not over a whole output. That could hide a
    fault, so such inputs are also tried with zeros in its place.
    """
    sure = not all(map(is_finite, inputs.tensors))
    if (like := unless_it_raises(lambda: examiner.expect(inputs, sure=sure))) is None:
        return False
    has_nan = any(tensor.isnan().any() for tensor in inputs.tensors)
    actual, truth = examiner.call(inputs, like), examiner.truth(inputs, like)
    reached = any(tensor.isnan().any() for tensor in truth.values())
    for name, output in actual.items():
        if reached and output.shape == truth[name].shape:
            free = truth[name].isnan() | (output.isnan() & (has_nan and not output.isnan().all()))
            actual[name] = torch.where(free, truth[name].to(output), output)
    if examiner.failure(inputs, actual, truth):
        return True
    del actual, truth
    return has_nan and reached and _is_wrong(examiner, inputs.map(_without_nan))


def _without_nan(_: int, tensor: torch.Tensor) -> torch.Tensor:
    values = footprint(tensor := exact_copy(tensor))
    values.copy_(torch.where(values.isnan(), torch.zeros_like(values), values))
    return tensor


def _withheld(outcome: Ruling | NeedsBuild, data: UserTensors) -> Stop:
    start = f"Right on random tensors, but {data.description}"
    if isinstance(outcome, NeedsBuild):
        return refusal("rejected", f"{start} it asks for a new build. Its source must not depend on values.")
    status = outcome.verdict.status if outcome.verdict.status in _FAULTS else "runtime_error"
    fault = _FAULTS.get(status, "it raises or crashes")
    return refusal(status, f"{start} {fault}. {_ADVICE}{_ADVICE_ON_WEIGHTS * bool(data.weights)}")
