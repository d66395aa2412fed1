"""The worker's loop: load the candidate when told to, and call it on what lies in the shared buffer."""

import gc
import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any, NoReturn

import torch
from pydantic import BaseModel

from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.harness import graphs, hardware, memory
from kernelagent.sandbox.harness.aliasing import aliases
from kernelagent.sandbox.harness.apart import Apart
from kernelagent.sandbox.harness.buffer import Buffer
from kernelagent.sandbox.harness.caller import Caller, Result
from kernelagent.sandbox.harness.modules import explain, load_candidate, load_task
from kernelagent.sandbox.harness.protocol import (
    Assignment,
    Attach,
    Between,
    Capture,
    Compiling,
    Failed,
    Held,
    Idle,
    Inspect,
    Load,
    Loaded,
    NeedsBuild,
    Obstacle,
    Rearrange,
    Report,
    Timed,
    Turn,
    Weigh,
)
from kernelagent.sandbox.harness.step import Model, Step, Steppable
from kernelagent.sandbox.harness.strides import has_strides, restrided
from kernelagent.sandbox.harness.values import NotPlain, Outputs, describe, leaves
from kernelagent.sandbox.harness.weights import State, gather, load_weights, sources
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.worker import contract, one_function, surroundings
from kernelagent.sandbox.worker.candidate import NoModel, make_model
from kernelagent.sandbox.worker.extensions import BuildFailed, Extensions


def serve(channel: Channel) -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        importlib.import_module("cuda.bindings.driver")  # Now, since the assignment comes only under the lease.
    worker = Worker(channel, channel.receive(Assignment))
    channel.send(Loaded())
    handlers: dict[type[BaseModel], Callable[[Any], None]] = {
        Idle: worker.idle,
        Load: worker.load,
        Turn: worker.take_turn,
        Capture: worker.capture,
        Inspect: worker.inspect,
        Rearrange: worker.rearrange,
        Weigh: worker.weigh,
    }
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
        attach = channel.receive(Attach)
        self.terms, self.tight = attach.terms, attach.tight
        self.buffer = Buffer(self.hardware.device, attach.size, *channel.receive_fds(1))
        self.extensions = Extensions(assignment, self._ask_for, lambda: self.caller.calling)
        self.extensions.on_compiled = lambda seconds: channel.send(Compiling(seconds=seconds))
        self.settings = contract.global_settings()
        self.module: ModuleType | None = None
        self.steps: list[Step] = []
        """One for each instance. The last takes the calls."""
        self.places: dict[str, str] = {}
        """For each tensor of an instance, the reference's that it was given."""
        self.weights: list[torch.Tensor] = []
        self.replays: list[Steppable] = []
        self.earlier = contract.EarlierOutputs(tight=True)
        gc.freeze()  # So that weighing walks only what the candidate adds.
        self.held_before = memory.held_bytes(self.buffer)

    def idle(self, message: Idle) -> None:
        """Turns then show what a worker costs that does nothing."""
        outputs, module = [torch.zeros_like(self.buffer.view(slot)) for slot in message.outputs], torch.nn.Module()
        for number, slot in enumerate(message.state):
            module.register_buffer(str(number), torch.zeros_like(self.buffer.view(slot)))
        terms = self.terms.model_copy(update={"input_gradients": {}, "weight_gradients": []})
        places = {str(number): name for number, name in enumerate(terms.state)}
        self.steps = [Step(module, terms, places).through(lambda *_: outputs)]
        self.channel.send(Loaded())

    def load(self, message: Load) -> None:
        # Cloned, since the candidate's hooks may keep what they are given.
        stored, loose = (
            {name: self.buffer.view(slot).clone() for name, slot in slots.items()}
            for slots in (message.stored, message.loose)
        )
        homeless = []
        if message.how == "in_place":
            self.earlier = contract.EarlierOutputs(tight=self.tight)
            surroundings.write_in_place(self.steps[0].module, self.places, (stored, loose))
        else:
            homeless = self._make_instance((stored, loose), beside=message.how == "beside")
        self.hardware.synchronize()
        contract.check_settings(self.settings)
        self.channel.send(Loaded(homeless=homeless))

    def _make_instance(self, state: State, *, beside: bool) -> list[str]:
        self.steps = self.steps[:1] if beside else []  # Frees the last one first.
        self.weights, self.replays = [], []
        self.extensions.loading = True
        self.earlier = contract.EarlierOutputs(tight=self.tight)
        self.module = self.module or load_candidate(self.assignment.source)
        model = make_model(self.module, self.init_arguments, self.hardware.device, self.assignment.job.settings)
        self.places = sources(model, state)
        homeless = load_weights(model, state)
        stored, loose = gather(model)
        self.weights = [tensor for name, tensor in (stored | loose).items() if name in self.places]
        self.steps.append(Step(model, self.terms, self.places))
        self.extensions.loading = False
        return homeless

    def rearrange(self, message: Rearrange) -> None:
        self.steps, self.weights = self.steps[:1], []
        self.earlier = contract.EarlierOutputs(tight=self.tight)  # An output may be a view of a weight.
        if message.what == "move_weights":
            surroundings.move_weights(self.steps[0].module, self.places)
        self.hardware.synchronize()
        self.channel.send(Loaded())

    def take_turn(self, turn: Turn) -> None:
        places = [{name: self.buffer.view(slot) for name, slot in call.outputs.items()} for call in turn.calls]
        with surroundings.side_stream() if turn.delayed else nullcontext():
            steps: Sequence[Steppable] = self.replays if turn.replay else self._steps(turn)
            if turn.passes:
                other = self.buffer.inputs(turn.other) if turn.other else None
                steps = [Apart(self.steps[-1], turn.passes, other, self._await_upstream)]
            results = self.caller.take_turn(steps, turn, self.buffer, places)
        self.channel.send(Timed(nanoseconds=[result.nanoseconds for result in results]))
        is_plain = self.module is not None and not (turn.replay or turn.delayed)
        shared = self._aliases(turn, results) if is_plain else []
        if is_plain:
            self._check_contract(turn, results)
        if self.tight and not turn.timed:
            self.hardware.release()
        report = Report(
            returned=[{name: describe(tensor) for name, tensor in each.outputs.items()} for each in results],
            strides=[{name: list(tensor.stride()) for name, tensor in each.delivered.items()} for each in results],
            other_strides=not all(
                has_strides(result.outputs[name], call.strides[name])
                for call, result in zip(turn.calls, results, strict=True)
                for name in call.strides.keys() & result.outputs.keys()
            ),
            aliases=shared[:1000],
            called_extension=self.extensions.called,
            peak_bytes=self.caller.peak_bytes,
        )
        self.channel.send(report)

    def capture(self, message: Capture) -> None:
        def forget_calls() -> None:
            self.extensions.called = False

        turn, obstacle, self.replays = message.turn, "", []
        batch = [self.buffer.inputs(call) for call in turn.all_calls]
        self.caller.calling = True
        try:
            self.replays = [graphs.Replay(self._steps(turn)[0], batch, forget_calls)] * len(batch)
            obstacle = "" if self.extensions.called else "it does not call its extension during a capture"
        except graphs.NotCapturable as error:
            obstacle = str(error)
        self.caller.calling, self.extensions.called = False, True
        self.hardware.synchronize()
        self.channel.send(Obstacle(cause=obstacle))

    def inspect(self, message: Inspect) -> None:
        self.caller.calling = True
        cause = one_function.obstacle(self.steps[-1], self.buffer.inputs(message.call))
        self.caller.calling = False
        self.hardware.synchronize()
        self.channel.send(Obstacle(cause=cause[:400]))

    def weigh(self, _: Weigh) -> None:
        # What these hold is the caller's, or may be weights that the candidate has let go of.
        self.earlier, self.weights = contract.EarlierOutputs(tight=self.tight), []
        self.channel.send(Held(bytes=memory.held_bytes(self.buffer) - self.held_before))

    def failure(self, error: BaseException) -> Failed:
        if (failed := self.extensions.failure) and (isinstance(error, BuildFailed) or not self.extensions.called):
            return Failed(status=failed.status, message=failed.message[:20_000])
        if isinstance(error, contract.Breach):
            return Failed(status="rejected", message=str(error))
        if isinstance(error, graphs.CaptureFailed):
            return Failed(status="runtime_error", message=str(error))
        if isinstance(error, NotPlain):
            return Failed(status="rejected", message=f"Its {error}.")
        if isinstance(error, NoModel):
            return Failed(status="no_code", message=str(error))
        unparsed = isinstance(error, SyntaxError) and self.module is None
        return Failed(status="build_error" if unparsed else "runtime_error", message=explain(error))

    def _await_upstream(self) -> None:
        self.hardware.synchronize()
        self.channel.send(Between())
        self.channel.receive(Between)

    def _steps(self, turn: Turn) -> list[Step]:
        step = self.steps[-1]
        if turn.delayed:
            batch = [self.buffer.inputs(call).tensors for call in turn.calls]
            return [step.through(surroundings.held_up(step.forward, tensors, turn.delayed)) for tensors in batch]
        return [
            step.through(_restriding(step.forward, call.strides)) if turn.restride else step for call in turn.all_calls
        ]

    def _aliases(self, turn: Turn, results: list[Result]) -> list[tuple[str, str]]:
        inputs = self.buffer.inputs(turn.calls[-1]).tensors
        return aliases(results[-1].outputs, inputs, self.terms, self.weights, self.earlier.last)

    def _check_contract(self, turn: Turn, results: list[Result]) -> None:
        if self.extensions.failure and not self.extensions.called:
            raise BuildFailed  # It caught the failure and fell back on PyTorch.
        if self.extensions.called_late:
            raise contract.Breach("It calls its extension after forward has returned. Do all the work inside forward.")
        contract.check_settings(self.settings)
        self.earlier.check_and_add(self._own(results[-1].outputs))
        for call, result in zip(turn.calls, results, strict=True):
            contract.check_layouts(result.inputs, call, self.terms.mutable)
            if not turn.timed:
                contract.check_finished(result.outputs, result.delivered)

    def _own(self, outputs: Outputs) -> Outputs:
        """Without views of the inputs or of the module's state, which the next call's replace."""
        step = self.steps[-1]
        return {
            name: tensor for name, tensor in outputs.items() if not (self.buffer.holds(tensor) or step.holds(tensor))
        }

    def _ask_for(self, key: str, request: BuildRequest) -> NoReturn:
        self.channel.send(NeedsBuild(requests={key: request}))
        os._exit(0)


def _restriding(model: Model, strides: dict[str, list[int]]) -> Model:
    """Makes the copies that the model's user would need, and returns the model's own output for the checks."""

    def call(*arguments: Any) -> Any:
        output = model(*arguments)
        for name, leaf in leaves(output, "output"):
            if name in strides and isinstance(leaf, torch.Tensor):
                restrided(leaf, strides[name])
        return output

    return call
