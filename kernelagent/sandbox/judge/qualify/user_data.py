"""The user's own weights and inputs, read once and seen to suit the task before a token is spent."""

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kernelagent.sandbox.harness.buffer import exact_copy
from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.judge.comparison import is_finite
from kernelagent.sandbox.judge.inputs.sampler import SEED
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask
from kernelagent.sandbox.judge.qualify.steps import Steps
from kernelagent.sandbox.judge.qualify.user_inputs import read_inputs
from kernelagent.sandbox.judge.qualify.user_weights import read_weights
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.settings import UserData


@dataclass
class UserTensors:
    """Kept on the CPU."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    calls: list[Inputs] = field(default_factory=list)

    @property
    def description(self) -> str:
        """Empty if there are none."""
        parts = ["with the user's own weights"] * bool(self.weights) + ["on the user's own inputs"] * bool(self.calls)
        return " and ".join(parts)

    @property
    def digest(self) -> str:
        """Of the values, so that it holds for a file that is renamed or saved again. Empty if there are none."""
        tensors = [*self.weights.values(), *(tensor for call in self.calls for tensor in call.tensors)]
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:12] if tensors else ""

    def put_weights(self, reference: Reference) -> None:
        """They stay until the next `reseed`."""
        reference.model.load_state_dict(self.weights, strict=False)
        reference.forget_float64()


def on_device(call: Inputs, device: torch.device) -> Inputs:
    return call.map(lambda _, tensor: exact_copy(tensor, device=device))


def admit(data: UserData, reference: Reference, qualified: QualifiedTask, steps: Steps) -> UserTensors:
    tensors = UserTensors(
        read_weights(data.weights, data.prefix, reference.model) if data.weights else {},
        read_inputs(data.inputs, reference, qualified) if data.inputs else [],
    )
    if tensors.weights:
        tensors.put_weights(reference)
    for number, call in enumerate(tensors.calls, 1):
        what = f"call {number} of the --inputs file" + " and the --weights file" * bool(tensors.weights)
        _require_answer(on_device(call, reference.device), what, reference, qualified, steps)
    if tensors.weights:
        if not tensors.calls:
            _require_answer(reference.sampler.draw("own", SEED), "the --weights file", reference, qualified, steps)
        reference.reseed(SEED)
    facts = qualified.preparation
    facts.user_weights, facts.user_inputs, facts.user_digest = bool(tensors.weights), len(tensors.calls), tensors.digest
    return tensors


def _require_answer(inputs: Inputs, what: str, reference: Reference, qualified: QualifiedTask, steps: Steps) -> None:
    """Masks of -inf and NaN among the inputs may reach the output."""

    def attempt() -> None:
        outputs = reference.run(inputs)
        qualified.note_untimed(inputs, outputs)
        if not qualified.usable(outputs) and all(map(is_finite, inputs.tensors)):
            raise Unfit("not finite")

    # The exception's text could quote a value.
    if steps.failure(what, attempt) is not None:
        raise Unfit(
            f"With {what}, the reference itself raises or its output is not finite, so nothing could be checked. "
            "See that the file belongs to this task, and that its values fit the dtype."
        )
