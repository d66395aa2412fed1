"""The judge's loop: qualify one task, then try one candidate after another."""

import gc
import importlib
import os
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import torch

from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.harness.modules import explain
from kernelagent.sandbox.harness.protocol import (
    Autotune,
    Begin,
    Judge,
    Lease,
    NeedsBuild,
    Prepare,
    Prepared,
    Progress,
    Ruling,
    TraceBaseline,
    Trying,
)
from kernelagent.sandbox.harness.values import NotPlain
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.judge.checks.arena import Arena
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.checks.worker_client import WorkerClient
from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.sandbox.judge.qualify.missing import what_is_missing
from kernelagent.sandbox.judge.qualify.qualification import Qualification
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask
from kernelagent.sandbox.judge.qualify.steps import DeviceLost, Steps
from kernelagent.sandbox.judge.qualify.user_data import UserTensors, admit
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.sandbox.judge.timing.baselines import Baselines
from kernelagent.sandbox.judge.timing.draws import schedule
from kernelagent.sandbox.judge.timing.operators import Profiler
from kernelagent.sandbox.judge.trial import Trial
from kernelagent.schema.baselines import BASELINES
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.verdict import Verdict


class Case(NamedTuple):
    """What a judge holds from trial to trial."""

    reference: Reference
    qualified: QualifiedTask
    data: UserTensors
    baselines: Baselines


def serve(channel: Channel) -> None:
    _begin(channel.receive(Begin))
    channel.send(Trying(step=None))
    request = channel.receive(Prepare)
    device = hardware.start(request.job)
    try:
        case = _qualify(channel, request, device)
    except (ChannelClosed, DeviceLost):
        return
    except BaseException as error:  # noqa: BLE001 - the task may raise anything, SystemExit too
        channel.send(Prepared(preparation=Preparation(refusal=_why_unfit(error, device))))
        return
    _tidy(case.reference, device)
    facts = case.qualified.preparation
    caveats = [f"Not checked on these input variants, which the task turns off: {', '.join(facts.skipped_variants)}."]
    caveats = caveats if facts.skipped_variants else []
    facts.notes += caveats
    prepared = Prepared(
        preparation=facts,
        task_bytes=case.qualified.task_bytes,
        has_room_for_a_rival=case.baselines.allows_a_rival(),
        caveats=caveats,
    )
    channel.send(prepared)
    while True:
        order: Judge | Autotune | TraceBaseline = channel.receive((Judge, Autotune, TraceBaseline))
        if isinstance(order, TraceBaseline):
            channel.send(case.baselines.trace(BASELINES[order.name], order.size))
            return
        if isinstance(order, Autotune):
            _autotune(channel, case, device, order)
        outcome = prepared if isinstance(order, Autotune) else _try_candidate(channel, case, device, order)
        _tidy(case.reference, device)
        channel.send(outcome)


def _begin(order: Begin) -> None:
    if order.compile_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_HOME"] = str(order.compile_cache)
    if order.import_compiler:
        with suppress(ImportError):  # torch.compile will meet it again, and then it is reported.
            importlib.import_module("torch._inductor.compile_fx")


def _qualify(channel: Channel, request: Prepare, device: hardware.Hardware) -> Case:
    steps = Steps(device, request.lost, lambda step: channel.send(Trying(step=step)))
    reference = Reference(request.job, device.device)
    qualification = Qualification(reference, device, steps)
    try:
        qualified = qualification.run(cautious=request.cautious)
    except Exception as error:
        if qualification.size:
            raise Unfit(f"At {named(qualification.size)}: {_why_unfit(error, device)}") from None
        raise
    # Before torch.compile, so that a bad file is told at once.
    data = admit(request.data, reference, qualified, steps)
    baselines = Baselines(reference, device, qualified)
    baselines.measure(steps, Profiler(device, request.job.settings.precision, request.rates))
    return Case(reference, qualified, data, baselines)


def _autotune(channel: Channel, case: Case, device: hardware.Hardware, order: Autotune) -> None:
    def ask_for_lease(held: bool) -> None:
        channel.send(Lease(held=held))
        channel.receive(Lease)

    steps = Steps(device, order.lost, lambda step: channel.send(Trying(step=step)))
    case.baselines.autotune(steps, ask_for_lease)
    case.qualified.preparation.notes += steps.notes


def _try_candidate(channel: Channel, case: Case, device: hardware.Hardware, order: Judge) -> Ruling | NeedsBuild:
    reference, qualified, data, baselines = case
    ends = [Channel.from_fd(fd) for fd in channel.receive_fds(4 if order.rival else 2)]
    reference.truths = qualified.truths
    reference.reseed(order.seed)
    arena = Arena(device, qualified, [schedule(task_size, device).draws for task_size in qualified.task_sizes])
    if data.description:
        arena.buffer.bytes.zero_()  # The driver may hand back memory that held the user's tensors.
        device.synchronize()
    worker, *rivals = (
        WorkerClient(worker, pause_line.fileno(), arena, reference)
        for worker, pause_line in zip(ends[::2], ends[1::2], strict=True)
    )
    examiner = Examiner(reference, qualified, device, arena, worker, order.seed)
    with ExitStack() as stack, closing(arena.buffer):
        for end in ends:
            stack.callback(end.close)
        try:
            trial = Trial(examiner, baselines, order, data, next(iter(rivals), None))
            return trial.run(lambda: channel.send(Progress(stage="timing")))
        except BufferError as error:
            # Qualification saw too few draws to know. The retry has more room, and plans each call by its own shapes.
            qualified.shapes_vary = True
            for task_size in qualified.task_sizes:
                task_size.input_bytes, task_size.output_bytes = 2 * task_size.input_bytes, 2 * task_size.output_bytes
            return Ruling(verdict=Verdict(status="harness_error", message=str(error)))
        except torch.OutOfMemoryError:
            if order.shared_device or not worker.on_trial:
                raise
            message = "Out of memory: it holds so much of the GPU's that the reference cannot run beside it."
            return Ruling(verdict=Verdict(status="runtime_error", message=message), doubtful=True)


def _tidy(reference: Reference, device: hardware.Hardware) -> None:
    """An idle judge holds the weights and no more."""
    reference.forget_float64()
    reference.sampler.forget()
    gc.collect()
    # What is left is there for good, and collections need not walk it again.
    gc.freeze()
    device.release()


def _why_unfit(error: BaseException, device: hardware.Hardware) -> str:
    if isinstance(error, Unfit):
        return str(error)
    if isinstance(error, NotPlain):
        return f"The reference's {error}."
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return (
            f"The task does not fit in the device's {device.memory_bytes / (1 << 30):.1f} GiB, or in what other "
            "programs leave of it. Make the batch smaller, or use a larger device."
        )
    return "\n".join(filter(None, ["The task fails:", explain(error), what_is_missing(error)]))
