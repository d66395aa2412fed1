"""A candidate, or the reference, ready to be called with no judge: for the tools that look at a call from outside."""

import torch

from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.modules import load_candidate
from kernelagent.sandbox.harness.protocol import Assignment
from kernelagent.sandbox.harness.step import Step
from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.harness.weights import gather, load_weights, sources
from kernelagent.sandbox.judge.qualify.qualification import Qualification
from kernelagent.sandbox.judge.qualify.steps import Steps
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.worker.candidate import make_model
from kernelagent.schema.profile import Size


def step_and_inputs(
    assignment: Assignment, hardware: Hardware, variant: str = "own", size: Size | None = None, caching: bool = True
) -> tuple[Step, list[Inputs]]:
    """The reference's, if the assignment has no source. The caller has replaced `load_inline`.

    With `SIZES` and no `size`, the inputs are of the largest listed size. An edited kind may take several calls.
    """
    reference = Reference(assignment.job, hardware.device)
    Qualification(reference, hardware, Steps(hardware, {}, lambda _: None)).admit_only(variant)
    if not caching:  # Only now, or a library's harmless overrun in the reference would count against the candidate.
        torch.cuda.memory.caching_allocator_enable(False)
    step, sampler, state = reference.step, reference.sampler, gather(reference.model)
    if assignment.source:
        module = load_candidate(assignment.source)
        model = make_model(module, reference.init_arguments, hardware.device, assignment.job.settings)
        load_weights(model, state)
        step = Step(model, reference.terms, sources(model, state))
    return step, [
        sampler.draw(variant, call, size) for call in range(sampler.calls(variant, size or sampler.size) or 1)
    ]
