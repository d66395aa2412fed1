"""A worker with no judge, under compute-sanitizer or Nsight Compute. It calls the candidate and looks at no output."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.harness.step import afresh
from kernelagent.sandbox.isolation.confinement.layers import confine
from kernelagent.sandbox.isolation.confinement.linux import give_up_privileges
from kernelagent.sandbox.isolation.processes.channel import Channel
from kernelagent.sandbox.profiling.messages import Launch, Log, Signal
from kernelagent.sandbox.profiling.standalone import step_and_inputs
from kernelagent.sandbox.worker.extensions import Extensions

# Files, because a tool stands between the two processes and need not pass on any other channel.
_ORDER, _READY, _LEASED = Path("launch.json"), Path("ready"), Path("leased")
_RETURNED = "The call has returned."
_MAX_LOG = 100_000


def launch(channel: Channel) -> None:
    """Runs this module under the tool."""
    order = channel.receive(Launch)
    give_up_privileges(counters=order.policy.counters)
    _ORDER.write_text(order.model_dump_json())
    command, until = [*order.examination.command, sys.executable, "-Pm", __name__], order.examination.until
    tool = subprocess.Popen(command, stdout=subprocess.PIPE)
    _wait_for(lambda: _READY.exists() or tool.poll() is not None)
    channel.send(Signal())
    channel.receive(Signal)
    _LEASED.touch()
    assert tool.stdout is not None
    text = ""
    while len(text) < _MAX_LOG and (chunk := os.read(tool.stdout.fileno(), 1 << 16)):
        text += chunk.decode(errors="replace")
        if until and re.search(until, text):
            break
    channel.send(Log(text=text, returned=_RETURNED in text))


def _examine(order: Launch) -> NoReturn:
    _READY.touch()
    _wait_for(_LEASED.exists)
    assignment, examination = order.assignment, order.examination
    device = hardware.start(assignment.job)
    # Only now, once the tool has attached. Standard output stays the tool's.
    log = os.dup(1)
    os.dup2(2, 1)
    confine(order.policy, Path.home(), required=order.confinement_required)
    Extensions(assignment, lambda *_: os._exit(1), lambda: True)
    step, batch = step_and_inputs(assignment, device, examination.variant, examination.size, examination.caching)
    for number, inputs in enumerate(batch[:1] * examination.warm_up_calls + batch):
        with afresh(step, inputs) as call:
            if number == examination.warm_up_calls > 0:
                torch.cuda.profiler.start()
            call()
    device.synchronize()
    os.write(log, f"{_RETURNED}\n".encode())
    os._exit(0)


def _wait_for(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.01)


if __name__ == "__main__":
    _examine(Launch.model_validate_json(_ORDER.read_text()))
