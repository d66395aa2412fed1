"""Is the candidate right on the user's own tensors?

These checks come last. Once the candidate has seen the tensors, whatever it says, prints, returns or asks to have
built could carry their values to the LLM. So from then on the verdict is made of fixed sentences only.
"""

from kernelagent.sandbox.harness.protocol import NeedsBuild, Ruling
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.checks.checks import Checks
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
    # On random values first, so that a fault of the size alone is told in full, and its builds are made.
    for size in distinct([call.size for call in data.calls if call.size and call.size not in checks.reference.sizes]):
        checks.check_size(size)
    checks.size, checks.variant = None, "own"
    try:
        _check_exposed(checks, data)
    except Stop as stop:
        raise _withheld(stop.outcome, data) from None
    finally:
        checks.variant = "own"


def _check_exposed(checks: Checks, data: UserTensors) -> None:
    reference = checks.reference
    if data.weights:
        data.put_weights(reference)
        checks.usual.clear()
        checks.worker.renew()
        checks.worker.load(gather(reference.model))
        for task_size in checks.qualified.task_sizes:
            for checks.variant in [name for name in ("signed", "own") if name in checks.qualified.preparation.variants]:
                inputs = reference.sampler.draw(checks.variant, derive(checks.seed, "private"), task_size.size)
                if checks.is_wrong(inputs):
                    raise refusal("wrong", "")
    for call in data.calls:
        checks.worker.renew()
        if checks.is_wrong(on_device(call, reference.device)):
            raise refusal("wrong", "")


def _withheld(outcome: Ruling | NeedsBuild, data: UserTensors) -> Stop:
    start = f"Right on random tensors, but {data.description}"
    if isinstance(outcome, NeedsBuild):
        return refusal("rejected", f"{start} it asks for a new build. Its source must not depend on values.")
    status = outcome.verdict.status if outcome.verdict.status in _FAULTS else "runtime_error"
    fault = _FAULTS.get(status, "it raises or crashes")
    return refusal(status, f"{start} {fault}. {_ADVICE}{_ADVICE_ON_WEIGHTS * bool(data.weights)}")
