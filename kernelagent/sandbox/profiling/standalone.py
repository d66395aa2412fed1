"""A candidate, or the reference, ready to be called with no judge: for the tools that look at a call from outside."""

from collections.abc import Callable
from typing import Any

import torch

from kernelagent.sandbox.harness.modules import load_candidate
from kernelagent.sandbox.harness.protocol import Assignment
from kernelagent.sandbox.harness.weights import gather, load_weights
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.worker.candidate import make_model
from kernelagent.schema.profile import Size


def model_and_arguments(
    assignment: Assignment, device: torch.device, variant: str = "own", size: Size | None = None
) -> tuple[Callable[..., Any], list[Any]]:
    """The reference, if the assignment has no source. The caller has replaced `load_inline`.

    With `SIZES` and no `size`, the arguments are those of the largest listed size.
    """
    reference = Reference(assignment.job, device)
    model = reference.model
    if assignment.source:
        module = load_candidate(assignment.source)
        model = make_model(module, reference.init_arguments, device, assignment.job.settings)
        load_weights(model, gather(reference.model))
    return model, reference.sampler.draw(variant, 0, size).arguments()
