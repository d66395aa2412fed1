"""The worker's loop: load the candidate when told to, and call it on what lies in the shared buffer."""

import gc
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
from pydantic import BaseModel

from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.harness.buffer import Buffer
from kernelagent.sandbox.harness.caller import Caller, Model, Result
from kernelagent.sandbox.harness.modules import explain, load_candidate, load_task
from kernelagent.sandbox.harness.protocol import (
    Assignment,
    Attach,
    Failed,
    Held,
    Idle,
    Load,
    Loaded,
    NeedsBuild,
    Report,
    Timed,
    Turn,
    Weigh,
)
from kernelagent.sandbox.harness.values import Inputs, NotPlain, Outputs, describe
from kernelagent.sandbox.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.worker import contract, memory
from kernelagent.sandbox.worker.candidate import NoModel, make_model
from kernelagent.sandbox.worker.extensions import BuildFailed, Extensions
from kernelagent.sandbox.worker.weights import load_weights


def serve(channel: Channel) -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        importlib.import_module("cuda.bindings.driver")  # Now, since the assignment comes only under the lease.
    worker = Worker(channel, channel.receive(Assignment))
    channel.send(Loaded())
    handlers: dict[type[BaseModel], Callable[[Any], None]]
    handlers = {Idle: worker.idle, Load: worker.load, Turn: worker.take_turn, Weigh: worker.weigh}
    while True:
        message = channel.receive(tuple(handlers))  # type: ignore[arg-type, var-annotated]
        try:
            handlers[type(message)](message)
        except ChannelClosed:
            raise
        except BaseException as error:  # noqa: BLE001 - the candidate may raise anything, SystemExit too
            channel.send(worker.failure(error))
            return


class Worker:
    def __init__(self, channel: Channel, assignment: Assignment) -> None:
        self.channel, self.assignment = channel, assignment
        self.hardware = hardware.start(assignment.job)
        self.caller = Caller(self.hardware)
        _, self.init_arguments = load_task(assignment.job.task, self.hardware.device)
        self.terms = channel.receive(Attach)
        self.buffer = Buffer(self.hardware.device, self.terms.size, *channel.receive_fds(1))
        self.extensions = Extensions(assignment.builds, self._ask_for, lambda: self.caller.calling)
        self.settings = contract.global_settings()
        self.module: ModuleType | None = None
        self.model = _idle_model([])
        self.earlier = contract.EarlierOutputs(tight=True)
        gc.freeze()  # So that weighing walks only what the candidate adds.
        self.held_before = memory.held_bytes(self.buffer)

    def idle(self, message: Idle) -> None:
        """Turns then show what a worker costs that does nothing."""
        self.model = _idle_model([self.buffer.view(slot) for slot in message.outputs])
        self.channel.send(Loaded())

    def load(self, message: Load) -> None:
        self.model = _idle_model([])  # Frees the last one first.
        self.extensions.loading = True
        self.earlier = contract.EarlierOutputs(tight=self.terms.tight)
        self.module = self.module or load_candidate(self.assignment.source)
        model = make_model(self.module, self.init_arguments, self.hardware.device, self.assignment.job.settings)
        # Cloned, since the candidate's hooks may keep what they are given.
        stored, loose = (
            {name: self.buffer.view(slot).clone() for name, slot in slots.items()}
            for slots in (message.stored, message.loose)
        )
        homeless = load_weights(model, (stored, loose))
        self.model, self.extensions.loading = model, False
        self.hardware.synchronize()
        contract.check_settings(self.settings)
        self.channel.send(Loaded(homeless=homeless))

    def take_turn(self, turn: Turn) -> None:
        batch = [self.buffer.inputs(call) for call in turn.calls]
        places = [{name: self.buffer.view(slot) for name, slot in call.outputs.items()} for call in turn.calls]
        rehearsal = self.buffer.inputs(turn.rehearsal) if turn.rehearsal else None
        results = self.caller.take_turn(self.model, turn, batch, places, rehearsal)
        self.channel.send(Timed(nanoseconds=[result.nanoseconds for result in results]))
        self._check_contract(turn, batch, results)
        if self.terms.tight and not turn.timed:
            self.hardware.release()
        report = Report(
            returned=[{name: describe(tensor) for name, tensor in each.outputs.items()} for each in results],
            strides=[{name: list(tensor.stride()) for name, tensor in each.delivered.items()} for each in results],
            called_extension=self.extensions.called,
        )
        self.channel.send(report)

    def weigh(self, _: Weigh) -> None:
        self.earlier = contract.EarlierOutputs(tight=self.terms.tight)  # What it holds is the caller's.
        self.channel.send(Held(bytes=memory.held_bytes(self.buffer) - self.held_before))

    def failure(self, error: BaseException) -> Failed:
        if (failed := self.extensions.failure) and (isinstance(error, BuildFailed) or not self.extensions.called):
            return Failed(status=failed.status, message=failed.message[:20_000])
        if isinstance(error, contract.Breach):
            return Failed(status="rejected", message=str(error))
        if isinstance(error, NotPlain):
            return Failed(status="rejected", message=f"Its {error}.")
        if isinstance(error, NoModel):
            return Failed(status="no_code", message=str(error))
        unparsed = isinstance(error, SyntaxError) and self.module is None
        return Failed(status="build_error" if unparsed else "runtime_error", message=explain(error))

    def _check_contract(self, turn: Turn, batch: list[Inputs], results: list[Result]) -> None:
        if self.module is None:
            return
        if self.extensions.failure and not self.extensions.called:
            raise BuildFailed  # It caught the failure and fell back on PyTorch.
        if self.extensions.called_late:
            raise contract.Breach("It calls its extension after forward has returned. Do all the work inside forward.")
        contract.check_settings(self.settings)
        self.earlier.check_and_add(self._own(results[-1].outputs))
        for call, inputs, result in zip(turn.calls, batch, results, strict=True):
            contract.check_layouts(inputs, call, self.terms.mutable)
            if not turn.timed:
                contract.check_finished(result.outputs, result.delivered)

    def _own(self, outputs: Outputs) -> Outputs:
        """Without views of the inputs, which the judge itself overwrites."""
        return {name: tensor for name, tensor in outputs.items() if not self.buffer.holds(tensor)}

    def _ask_for(self, key: str, request: BuildRequest) -> NoReturn:
        self.channel.send(NeedsBuild(requests={key: request}))
        os._exit(0)


def _idle_model(like: list[torch.Tensor]) -> Model:
    outputs = [torch.zeros_like(tensor) for tensor in like]
    return lambda *_: outputs
