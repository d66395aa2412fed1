"""Runs one call of a candidate under one of NVIDIA's tools. profiling/under_tool.py is the other end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from kernelagent.sandbox.devices.candidate_builds import CandidateBuilds
from kernelagent.sandbox.devices.gpus import counters_are_restricted
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed
from kernelagent.sandbox.isolation.processes.warm import Warm
from kernelagent.sandbox.profiling.messages import Examination, Launch, Log, Signal

Lease = Callable[[], AbstractContextManager[None]]
_IMPORT_SECONDS = 120


@dataclass
class Tools:
    warm: Warm
    policy: Policy
    lease: Lease

    def run(self, builds: CandidateBuilds, examination: Examination, seconds: float) -> Log:
        """A tool needs a new interpreter, which is slow to start. The device is leased only once it has."""
        # The tool needs sockets and shared memory. The worker under it confines itself before it loads the task.
        unconfined = self.policy.model_copy(update={"confine": False})
        with self.warm.spawn("kernelagent.sandbox.profiling.under_tool:launch", unconfined) as child:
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
