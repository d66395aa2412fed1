"""A candidate, or the reference, ready to be called with no judge: for the tools that look at a call from outside."""

from collections.abc import Callable
from typing import Any

import torch

from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.harness.modules import load_candidate
from kernelagent.sandbox.harness.protocol import Assignment
from kernelagent.sandbox.harness.weights import gather, load_weights
from kernelagent.sandbox.judge.inputs.variants import VARIANTS
from kernelagent.sandbox.judge.qualify.qualification import Qualification
from kernelagent.sandbox.judge.qualify.steps import Steps
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.worker.candidate import make_model
from kernelagent.schema.profile import Size


def model_and_arguments(
    assignment: Assignment, device: torch.device, variant: str = "own", size: Size | None = None
) -> tuple[Callable[..., Any], list[Any]]:
    """The reference, if the assignment has no source. The caller has replaced `load_inline`.

    With `SIZES` and no `size`, the arguments are those of the largest listed size. An edited kind of input may take
    several calls, so for one of those a function that makes them all stands in for the model.
    """
    reference = Reference(assignment.job, device)
    model = reference.model
    if assignment.source:
        module = load_candidate(assignment.source)
        model = make_model(module, reference.init_arguments, device, assignment.job.settings)
        load_weights(model, gather(reference.model))
    sampler = reference.sampler
    if not VARIANTS[variant].edited:
        return model, sampler.draw(variant, 0, size).arguments()
    started = hardware.start(assignment.job)
    Qualification(reference, started, Steps(started, {}, lambda _: None)).admit_only(variant)

    def call_on_each_draw() -> None:
        for call in range(sampler.calls(variant, size or sampler.size) or 1):
            model(*sampler.draw(variant, call, size).arguments())

    return call_on_each_draw, []
