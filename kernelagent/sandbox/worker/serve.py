"""The worker's loop: load the candidate when told to, and call it on what lies in the shared buffer."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.harness.buffer import Buffer, dense_strides, footprint
from kernelagent.sandbox.harness.modules import explain, load_candidate, load_task
from kernelagent.sandbox.harness.protocol import (
    Assignment,
    Attach,
    Call,
    Failed,
    Load,
    Loaded,
    NeedsBuild,
    Report,
    Timed,
    Turn,
)
from kernelagent.sandbox.harness.stopwatch import stopwatch, undisturbed
from kernelagent.sandbox.harness.values import Inputs, NotPlain, Outputs, describe, flatten
from kernelagent.sandbox.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.worker import contract
from kernelagent.sandbox.worker.candidate import NoModel, make_model
from kernelagent.sandbox.worker.extensions import BuildFailed, Extensions
from kernelagent.sandbox.worker.weights import load_weights

_copy = torch._C.TensorBase.copy_
_TAIL = 64


def serve(channel: Channel) -> None:
    worker = Worker(channel, channel.receive(Assignment))
    channel.send(Loaded())
    while True:
        message = channel.receive((Load, Turn))
        try:
            worker.load(message) if isinstance(message, Load) else worker.take_turn(message)
        except ChannelClosed:
            raise
        except BaseException as error:  # noqa: BLE001 - the candidate may raise anything, SystemExit too
            channel.send(worker.failure(error))
            return


class Worker:
    def __init__(self, channel: Channel, assignment: Assignment) -> None:
        self.channel, self.assignment = channel, assignment
        self.hardware = hardware.start(assignment.job)
        self.time_call = stopwatch(self.hardware)
        _, self.init_arguments = load_task(assignment.job.task, self.hardware.device)
        self.terms = channel.receive(Attach)
        self.buffer = Buffer(self.hardware.device, self.terms.size, *channel.receive_fds(1))
        self.extensions = Extensions(assignment.builds, self._ask_for)
        self.settings = contract.global_settings()
        self.module: ModuleType | None = None
        self.called_extension = False
        # Until a candidate is loaded, turns show what a worker costs that does nothing.
        self.idle = {name: torch.zeros_like(self.buffer.view(slot)) for name, slot in self.terms.outputs.items()}
        self.model: Callable[..., Any] = lambda *_: None
        self.earlier = contract.EarlierOutputs(keep_first=False)

    def load(self, message: Load) -> None:
        self.idle, self.model = {}, lambda *_: None
        self.earlier = contract.EarlierOutputs(keep_first=not self.terms.tight)
        self.module = self.module or load_candidate(self.assignment.source)
        model = make_model(self.module, self.init_arguments, self.hardware.device, self.assignment.job.settings.mode)
        # Cloned, since the candidate's hooks may keep what they are given.
        stored, loose = (
            {name: self.buffer.view(slot).clone() for name, slot in slots.items()}
            for slots in (message.stored, message.loose)
        )
        homeless = load_weights(model, (stored, loose))
        self.model = model
        self.hardware.synchronize()
        contract.check_settings(self.settings)
        self.channel.send(Loaded(homeless=homeless))

    def take_turn(self, turn: Turn) -> None:
        with undisturbed(turn.core):
            results = [self._call(call, turn.timed) for call in turn.calls]
            calls_then = self.extensions.finished
            self.hardware.synchronize()
            self.channel.send(Timed(nanoseconds=[nanoseconds for _, nanoseconds in results]))
        returned = [outputs for outputs, _ in results]
        self._check_quiet(calls_then)
        contract.check_settings(self.settings)
        self.earlier.check_and_add([self._own(outputs) for outputs in returned])
        if self.extensions.failure and not self.called_extension:
            raise BuildFailed  # It caught the failure and fell back on PyTorch.
        described = [{name: describe(tensor) for name, tensor in outputs.items()} for outputs in returned]
        if self.terms.tight and not turn.timed:
            self.hardware.release()
        strides = [{name: dense_strides(tensor) for name, tensor in outputs.items()} for outputs in returned]
        self.channel.send(Report(returned=described, strides=strides, called_extension=self.called_extension))

    def failure(self, error: BaseException) -> Failed:
        if (failed := self.extensions.failure) and (isinstance(error, BuildFailed) or not self.called_extension):
            return Failed(status=failed.status, message=failed.message[:20_000])
        if isinstance(error, contract.Breach):
            return Failed(status="rejected", message=str(error))
        if isinstance(error, NotPlain):
            return Failed(status="rejected", message=f"Its {error}.")
        if isinstance(error, NoModel):
            return Failed(status="no_code", message=str(error))
        unparsed = isinstance(error, SyntaxError) and self.module is None
        return Failed(status="build_error" if unparsed else "runtime_error", message=explain(error))

    def _call(self, call: Call, timed: bool) -> tuple[Outputs, int]:
        inputs = Inputs(call.template, [self.buffer.view(slot) for slot in call.inputs])
        arguments = inputs.arguments()
        places = {name: self.buffer.view(slot) for name, slot in call.outputs.items()}
        calls_before = self.extensions.started
        if timed:
            output, nanoseconds = self.time_call(self.model, arguments)
        else:
            with self.hardware.poisoned([place.nbytes for place in places.values()]):
                output, nanoseconds = self.model(*arguments), 1
        calls_then = self.extensions.finished
        outputs = self.idle or flatten(output, self.hardware.device)
        delivered = {name: _deliver(outputs[name], places[name]) for name in places if name in outputs}
        self._check_quiet(calls_then)
        self.called_extension |= calls_then > calls_before
        if not timed:
            self.hardware.synchronize()
            for name, copy in delivered.items():
                contract.check_finished(outputs[name], copy)
        for index, (tensor, slot) in enumerate(zip(inputs.tensors, call.inputs, strict=True)):
            if index not in self.terms.mutable:
                contract.check_layout(tensor, slot)
        return outputs, nanoseconds

    def _check_quiet(self, calls_then: int) -> None:
        if self.extensions.started != calls_then:
            raise contract.Breach("It calls its extension after forward has returned. Do all the work inside forward.")

    def _own(self, outputs: Outputs) -> Outputs:
        """Without views of the inputs, which the judge itself overwrites."""
        return {name: tensor for name, tensor in outputs.items() if not self.buffer.holds(tensor)}

    def _ask_for(self, request: BuildRequest) -> NoReturn:
        self.channel.send(NeedsBuild(requests=[request]))
        os._exit(0)


def _deliver(output: Tensor, place: Tensor) -> Tensor:
    """The copy in the buffer; or the output itself, if it is not of the expected kind."""
    if (output.shape, output.dtype, output.device) != (place.shape, place.dtype, place.device):
        return output
    place = place.as_strided(place.shape, dense_strides(output))
    if output.is_cpu and output.stride() == place.stride() and output.numel() > _TAIL:
        # The end first: a thread that is still filling the output could stay ahead of a copy from the start.
        _copy(footprint(place)[-_TAIL:], footprint(output)[-_TAIL:])
        _copy(footprint(place)[:-_TAIL], footprint(output)[:-_TAIL])
    else:
        _copy(place, output)
    return place
