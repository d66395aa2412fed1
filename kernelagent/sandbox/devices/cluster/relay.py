"""Ray's driver, in a process of its own.

Ray reads its driver's environment, publishes its command line, takes over its signals, and ends it when the head is
lost. None of that may happen to the main process, which holds the API key and the run.
"""

import threading
from collections.abc import Iterator
from contextlib import closing, suppress

import ray
from ray.exceptions import RayError, RayTaskError

from kernelagent.errors import MachineError, TaskError
from kernelagent.sandbox.devices.cluster.messages import Answer, Call, Member, Open
from kernelagent.sandbox.devices.cluster.placement import Placed, last_line, place
from kernelagent.sandbox.devices.pool import MemberLost
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.isolation.processes.interpreter import serve_main


def serve(control: Channel) -> None:
    terms, actors = control.receive(Open), list[Placed]()

    def join() -> list[Member]:
        _connect(terms.address)
        control.send(Answer())
        actors.extend(place(terms))
        return [placed.member for placed in actors]

    control.send(Answer.of(join))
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
            if answer.error and answer.error[0] != TaskError.__name__:
                answer.error = MachineError.__name__, f"On the Ray node {placed.node}: {answer.error[1]}"
            yield answer
    except RayTaskError as error:
        yield Answer(error=(MachineError.__name__, f"On the Ray node {placed.node}: {last_line(error)}"))
    except RayError as error:
        ray.kill(placed.handle)  # If it was only out of reach, it must not keep its GPU.
        message = f"The evaluator on the Ray node {placed.node} was lost ({type(error).__name__})."
        yield Answer(error=(MemberLost.__name__, message))


if __name__ == "__main__":
    serve_main(serve)
