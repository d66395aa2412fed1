"""Learns what a candidate will build, off the device, so that all of it is built at once and before its turn.

Only a hint: a build that the probe misses costs a worker's start, and one that it imagines costs a build.
"""

from contextlib import suppress
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.utils import cpp_extension

from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.harness.modules import load_candidate, load_task
from kernelagent.sandbox.harness.protocol import Assignment, NeedsBuild
from kernelagent.sandbox.isolation.processes.channel import Channel
from kernelagent.sandbox.worker.extensions import Keys

MAX_EXTENSIONS = 16


def serve(channel: Channel) -> None:
    assignment = channel.receive(Assignment)
    requests: dict[str, BuildRequest] = {}
    keys = Keys()

    def load_inline(*args: Any, **kwargs: Any) -> MagicMock:
        request = BuildRequest.from_call(*args, **kwargs)
        requests[keys.of(request)] = request
        return MagicMock()

    vars(cpp_extension).update(load_inline=load_inline, load=None)
    # Candidates often build only if there is a GPU, and the probe sees none.
    vars(torch.cuda).update(is_available=lambda: assignment.job.kind == "cuda")
    with suppress(BaseException):
        _, arguments = load_task(assignment.job.task, torch.device("meta"))
        module = load_candidate(assignment.source)
        if not requests:
            values = arguments()
            with torch.device("meta"):
                module.ModelNew(*values)
    channel.send(NeedsBuild(requests=dict(list(requests.items())[:MAX_EXTENSIONS])))
