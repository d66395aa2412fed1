"""The judge's end of a worker. The worker runs only during its turns, and nothing that it says is taken on trust."""

import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from kernelagent.sandbox.harness.buffer import lay_out
from kernelagent.sandbox.harness.protocol import (
    RETURNED,
    Attach,
    Between,
    Call,
    Capture,
    Compiling,
    Failed,
    Held,
    Idle,
    Inspect,
    Loaded,
    Loading,
    NeedsBuild,
    Obstacle,
    Rearrange,
    Rearrangement,
    Report,
    Timed,
    Turn,
    Weigh,
)
from kernelagent.sandbox.harness.step import written_outputs
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.harness.weights import State
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.isolation.processes.messages import PAUSE, RESUME
from kernelagent.sandbox.judge.checks.arena import Arena
from kernelagent.sandbox.judge.reference.reference import Reference
from kernelagent.sandbox.judge.refusal import Stop, refusal

M = TypeVar("M", bound=BaseModel)

_START_SECONDS = 300
_WEIGHING_SECONDS = 10
_COMPILE_SECONDS = 300
"""Of a trial, that don't count as running. There is a limit, since only the worker knows what it was doing."""


class TurnResult(NamedTuple):
    nanoseconds: list[int]
    """As the worker reports them."""
    round_trip: int
    """By the judge's own clock."""
    report: Report


class WorkerClient:
    def __init__(self, channel: Channel, pause_line: int, arena: Arena, reference: Reference) -> None:
        self._channel, self._pause_line, self._arena, self._reference = channel, pause_line, arena, reference
        self.seconds_left: float = _START_SECONDS
        self._compile_seconds_left: float = _COMPILE_SECONDS
        self.on_trial = False
        """Until the candidate is loaded, a failure is ours."""
        self.called_extension = False
        self.peak_bytes = 0
        """Of its last untimed call."""

    def attach(self, *, tight: bool) -> None:
        buffer = self._arena.buffer
        self._exchange(Attach(size=buffer.size, terms=self._reference.terms, tight=tight), Loaded, fds=[buffer.fd])
        self._order(PAUSE)

    def idle(self, outputs: Outputs) -> Outputs:
        """Has the worker return a list of such outputs, at no cost. Returns them as they are then named."""
        returned = [tensor for name, tensor in outputs.items() if name.startswith(RETURNED)]
        state = [tensor for name, tensor in outputs.items() if name.startswith("self.")]
        self._ask(Idle(outputs=lay_out(returned, packed=True)[0], state=lay_out(state, packed=True)[0]), Loaded)
        return {f"output[{index}]": tensor for index, tensor in enumerate(returned)}

    def load(self, state: State, how: Loading = "new") -> list[str]:
        """Returns the reference's tensors that found no place in the candidate."""
        if not self.on_trial:
            self.on_trial = True
            self.renew()
        loaded = self._ask(self._arena.put_weights(state).model_copy(update={"how": how}), Loaded)
        needed = dict.fromkeys([*state[0], *self._reference.drawn_attributes, *self._reference.terms.state])
        return [name for name in needed if name in loaded.homeless]

    def rearrange(self, what: Rearrangement) -> None:
        self._ask(Rearrange(what=what), Loaded)

    def renew(self) -> None:
        """Gives the candidate the whole of `--timeout` again, for work that a plain task would not ask of it."""
        self.seconds_left = self._reference.settings.timeout

    def held_bytes(self) -> int:
        self.seconds_left += _WEIGHING_SECONDS
        return self._ask(Weigh(), Held).bytes

    def capture(self, turn: Turn) -> str:
        """Returns the obstacle, if there is one."""
        return self._ask(Capture(turn=turn), Obstacle).cause

    def inspect(self, call: Call) -> str:
        """Returns why forward is not one function, if it is not."""
        return self._ask(Inspect(call=call), Obstacle).cause

    def take_turn(self, turn: Turn, between: Callable[[], None] = lambda: None) -> TurnResult:
        """`between` runs between the turn's `passes`, if it has them."""
        start = time.perf_counter_ns()
        self._order(RESUME)
        if turn.passes:
            self._exchange(turn, Between)
            between()
        nanoseconds = self._exchange(Between() if turn.passes else turn, Timed).nanoseconds
        round_trip = time.perf_counter_ns() - start
        report = self._exchange(None, Report)
        self._order(PAUSE)
        if not len(nanoseconds) == len(report.returned) == len(report.strides) == len(turn.calls):
            raise _tampering()
        self.called_extension |= report.called_extension
        self.peak_bytes = report.peak_bytes
        return TurnResult(nanoseconds, round_trip, report)

    def outputs(self, calls: list[Call], batch: list[Inputs], report: Report) -> list[Outputs]:
        """What each call returned, once it is seen to be of the right kind and to have left its inputs alone."""
        results, terms = [], self._reference.terms
        for call, inputs, returned, strides in zip(calls, batch, report.returned, report.strides, strict=True):
            self._check_kinds(call, returned)
            if changed := set(self._arena.changed(call, inputs)) - set(terms.written(len(call.inputs))):
                raise refusal(
                    "rejected",
                    f"It overwrites its caller's input ({terms.title(min(changed), len(call.inputs))}), which the "
                    "reference leaves alone. Write to a new tensor.",
                )
            after = written_outputs(self._arena.buffer.inputs(call), terms)
            results.append(self._delivered(call, strides) | {name: tensor.clone() for name, tensor in after.items()})
        return results

    def _check_kinds(self, call: Call, returned: dict[str, str]) -> None:
        if returned.keys() != call.outputs.keys():
            got, wanted = (", ".join(names)[:300] or "nothing" for names in (returned, call.outputs))
            raise refusal("wrong", f"It returns {got}, but the reference returns {wanted}.")
        for name, slot in call.outputs.items():
            if returned[name] != (wanted := f"{slot.dtype} {slot.shape} on {self._reference.device.type}"):
                raise refusal("wrong", f"Its {name} is {returned[name]:.200}, but the reference's is {wanted}.")

    def _delivered(self, call: Call, strides: dict[str, list[int]]) -> Outputs:
        outputs = {}
        for name, slot in call.outputs.items():
            steps = strides.get(name, [])
            last = sum((size - 1) * step for size, step in zip(slot.shape, steps, strict=False))
            if len(steps) != len(slot.shape) or (0 not in slot.shape and last >= math.prod(slot.shape)):
                raise _tampering()
            outputs[name] = self._arena.buffer.view(slot.model_copy(update={"strides": steps}))
        return outputs

    def _ask(self, message: BaseModel, expected: type[M]) -> M:
        self._order(RESUME)
        answer = self._exchange(message, expected)
        self._order(PAUSE)
        return answer

    def _exchange(self, message: BaseModel | None, expected: type[M], fds: list[int] | None = None) -> M:
        start = time.monotonic()
        try:
            if message is not None:
                self._channel.send(message, max(self.seconds_left, 0.001))
            if fds:
                self._channel.send_fds(fds)
            answer = self._receive(expected, start)
        except TimeoutError:
            limit = self._reference.settings.timeout
            answer = Failed(
                status="timeout",
                message=f"It ran for more than {limit:g} s in all: an endless loop, a deadlock, or a very slow kernel.",
            )
        except ChannelClosed:
            raise refusal("runtime_error" if self.on_trial else "harness_error", "", worker_lost=True) from None
        finally:
            self.seconds_left -= time.monotonic() - start
        if isinstance(answer, Failed):
            raise refusal(answer.status if self.on_trial else "harness_error", answer.message)
        if isinstance(answer, NeedsBuild):
            raise Stop(answer)
        return answer

    def _receive(self, expected: type[M], start: float) -> M | Failed | NeedsBuild:
        kinds: Any = (expected, Failed, NeedsBuild, Compiling)
        while (left := self.seconds_left - (time.monotonic() - start)) > 0:
            answer: M | Failed | NeedsBuild | Compiling = self._channel.receive(kinds, left)
            if not isinstance(answer, Compiling):
                return answer
            credit = min(answer.seconds, self._compile_seconds_left)
            self._compile_seconds_left -= credit
            self.seconds_left += credit
        raise TimeoutError

    def _order(self, order: bytes) -> None:
        """A paused worker cannot slow the baselines down, nor work on after its clock has stopped."""
        try:
            os.write(self._pause_line, order)
            os.read(self._pause_line, 1)
        except OSError:
            pass  # It has died, which the next exchange reports.


def _tampering() -> Stop:
    return refusal("rejected", "It tampers with the process that measures it.")
