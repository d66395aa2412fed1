"""Runs one call of a candidate under one of NVIDIA's tools. worker/solo.py is the other end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from pydantic import BaseModel

from kernelagent.sandbox.candidate_builds import CandidateBuilds
from kernelagent.sandbox.confinement.policy import Policy
from kernelagent.sandbox.devices import counters_are_restricted
from kernelagent.sandbox.harness.protocol import Assignment
from kernelagent.sandbox.processes.channel import ChannelClosed
from kernelagent.sandbox.processes.warm import Warm
from kernelagent.sandbox.profiling.figures import Size

Lease = Callable[[], AbstractContextManager[None]]
_IMPORT_SECONDS = 120


class Examination(BaseModel):
    command: list[str]
    """The tool and its options."""
    variables: dict[str, str] = {}
    until: str | None = None
    """A pattern in the tool's output after which the rest is not waited for."""
    counters: bool = False
    """The tool reads the GPU's performance counters."""
    warm_up_calls: int = 0
    variant: str = "own"
    size: Size | None = None


class Launch(BaseModel):
    examination: Examination
    assignment: Assignment
    policy: Policy
    confinement_required: bool


class Signal(BaseModel):
    """From the process when it has imported torch, and to it when the device is leased."""


class Log(BaseModel):
    text: str
    returned: bool
    """The call came to its end."""


@dataclass
class Tools:
    warm: Warm
    policy: Policy
    lease: Lease

    def run(self, builds: CandidateBuilds, examination: Examination, seconds: float) -> Log:
        """A tool needs a new interpreter, which is slow to start. The device is leased only once it has."""
        # The tool needs sockets and shared memory. The worker under it confines itself before it loads the task.
        unconfined = self.policy.model_copy(update={"confine": False})
        with self.warm.spawn("kernelagent.sandbox.worker.solo:launch", unconfined) as child:
            launch = Launch(
                examination=examination,
                assignment=builds.assignment(child.scratch),
                policy=self.policy.model_copy(update={"counters": examination.counters and counters_are_restricted()}),
                confinement_required=self.warm.confined,
            )
            try:
                child.channel.send(launch)
                child.channel.receive(Signal, _IMPORT_SECONDS)
                with self.lease(), child:  # It ends before the lease does.
                    child.channel.send(Signal())
                    return child.channel.receive(Log, seconds)
            except (ChannelClosed, TimeoutError):
                return Log(text="", returned=False)
