"""Where a call's inputs and outputs lie in the shared buffer."""

import random

from kernelagent.sandbox.harness.buffer import ALIGNMENT, Buffer, footprint, lay_out
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.protocol import RETURNED, Call, Load
from kernelagent.sandbox.harness.values import Inputs, Outputs, same_bits
from kernelagent.sandbox.harness.weights import State
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask, call_bytes

_SHIFTS = 64


class Arena:
    """Baselines and candidate read their inputs from the same memory, so that its placement favours neither."""

    def __init__(self, hardware: Hardware, qualified: QualifiedTask, calls: list[int]) -> None:
        """`calls` is how many one turn holds, on each task_size."""
        self._hardware = hardware

        def room(call_bytes: int) -> int:
            return (3 * call_bytes + (1 << 20) if qualified.shapes_vary else call_bytes) + _SHIFTS * ALIGNMENT

        turns = [
            n * room(each.input_bytes + each.output_bytes) for n, each in zip(calls, qualified.task_sizes, strict=True)
        ]
        # A size that is drawn may be a little larger than the corners that qualification tried.
        untimed = room(qualified.untimed_bytes + qualified.untimed_bytes // 4)
        # Two calls' inputs, or one's with gaps in its upstream gradients.
        turns += [
            room(3 * each.input_bytes + each.output_bytes)
            for each in qualified.task_sizes
            if qualified.preparation.gradients
        ]
        self.buffer = Buffer(hardware.device, max(*turns, untimed, qualified.weight_bytes))
        self._chance = random.SystemRandom()

    def fits(self, inputs: Inputs, outputs: Outputs) -> bool:
        return call_bytes(inputs, outputs) + _SHIFTS * ALIGNMENT <= self.buffer.size

    def plan(self, batch: list[Inputs], expected: list[Outputs]) -> list[Call]:
        calls, end = [], 0
        for inputs, outputs in zip(batch, expected, strict=True):
            # Inputs move from call to call, as a caller's do, which shows up a kept pointer.
            slots, end = lay_out(inputs.tensors, end + self._chance.randrange(_SHIFTS) * ALIGNMENT)
            returned = {name: tensor for name, tensor in outputs.items() if name.startswith(RETURNED)}
            places, end = lay_out(returned.values(), end, packed=True)
            strides = {name: list(tensor.stride()) for name, tensor in returned.items() if name.startswith("output")}
            named = dict(zip(returned, places, strict=True))
            calls.append(Call(template=inputs.template, inputs=slots, outputs=named, strides=strides))
        return calls

    def fill(self, calls: list[Call], batch: list[Inputs]) -> None:
        for call, inputs in zip(calls, batch, strict=True):
            for slot, tensor in zip(call.inputs, inputs.tensors, strict=True):
                self.buffer.write(slot, tensor)
        self._hardware.synchronize()

    def changed(self, call: Call, inputs: Inputs) -> list[int]:
        """The input tensors whose bits are no longer what was put there."""
        pairs = enumerate(zip(self.buffer.inputs(call).tensors, inputs.tensors, strict=True))
        return [index for index, (now, was) in pairs if not same_bits(footprint(now), footprint(was))]

    def put_weights(self, state: State) -> Load:
        stored, loose = state
        tensors = [*stored.values(), *loose.values()]
        slots, _ = lay_out(tensors, packed=True)
        for slot, tensor in zip(slots, tensors, strict=True):
            self.buffer.view(slot).copy_(tensor)
        self._hardware.synchronize()
        return Load(
            stored=dict(zip(stored, slots, strict=False)), loose=dict(zip(loose, slots[len(stored) :], strict=True))
        )
