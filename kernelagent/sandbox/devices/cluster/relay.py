"""Ray's driver, in a process of its own.

Ray reads its driver's environment, publishes its command line, takes over its signals, and ends it when the head is
lost. None of that may happen to the main process, which holds the API key and the run.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress

import ray
from ray.exceptions import RayError, RayTaskError

from kernelagent.errors import KernelAgentError, MachineError, UsageError
from kernelagent.sandbox.devices.cluster.messages import Answer, Call, Connected, Failure, Join, Joined
from kernelagent.sandbox.devices.cluster.placement import Placed, last_line, place
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed


def serve(control: Channel) -> None:
    join = control.receive(Join)
    try:
        _connect(join.address)
        control.send(Connected())
        actors = place(join)
    except KernelAgentError as error:
        control.send(Failure(cause="usage" if isinstance(error, UsageError) else "machine", message=str(error)))
        return
    control.send(Joined(members=[placed.member for placed in actors]))
    while True:
        (fd,) = control.receive_fds(1)
        threading.Thread(target=_pass_on, args=(Channel.from_fd(fd), actors), daemon=True).start()


def _connect(address: str) -> None:
    try:
        ray.init(address=address, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise MachineError(
            f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())[:600]} "
            "Run kernelagent on one of the cluster's nodes, where `ray status` works."
        ) from None


def _pass_on(caller: Channel, actors: list[Placed]) -> None:
    with closing(caller), suppress(ChannelClosed):
        call = caller.receive(Call)
        for answer in _answers(actors[call.member], call):
            caller.send(answer)


def _answers(placed: Placed, call: Call) -> Iterator[Answer]:
    try:
        for reference in placed.handle.answer.remote(call.model_dump_json()):
            answer = Answer.model_validate_json(ray.get(reference))
            if answer.failure and answer.failure.cause == "machine":
                answer.failure.message = f"On the Ray node {placed.node}: {answer.failure.message}"
            yield answer
    except RayTaskError as error:
        yield Answer(failure=Failure(cause="machine", message=f"On the Ray node {placed.node}: {last_line(error)}"))
    except RayError as error:
        ray.kill(placed.handle)  # If it was only out of reach, it must not keep its GPU.
        message = f"The evaluator on the Ray node {placed.node} was lost ({type(error).__name__})."
        yield Answer(failure=Failure(cause="lost", message=message))


def _die_with_main() -> None:
    """Standard input is a pipe from the main process."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_die_with_main, daemon=True).start()
    with suppress(ChannelClosed):
        serve(Channel.from_fd(int(sys.argv[1])))
    os._exit(0)
