"""The main process's end of a trace. Each is taken by a process of its own, since a profiler leaves one slower."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kernelagent.sandbox.devices import metrics
from kernelagent.sandbox.devices.candidate_builds import CandidateBuilds
from kernelagent.sandbox.devices.tools import Tools
from kernelagent.sandbox.harness.protocol import Assignment, Failed, Job, NeedsBuild
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed
from kernelagent.sandbox.profiling.messages import WARM_UP_CALLS, Examination, Traced, Tracing
from kernelagent.schema.profile import Size, Trace
from kernelagent.schema.verdict import without_folders

_WORTH_COUNTING = 0.1
"""The least share of the device's time for which a kernel's counters are read. Reading them takes seconds."""
_COUNT_SECONDS = 30


class Tracer:
    def __init__(self, ncu: Path | None) -> None:
        self._ncu = ncu
        """None too once the machine has refused it the counters, since there is no use in asking again."""
        self._too_slow: set[str] = set()
        """The tasks, by digest, on which it ran out of time. It holds the device meanwhile."""

    def of_candidate(self, tools: Tools, job: Job, builds: CandidateBuilds, size: Size) -> Trace:
        while True:
            answer = _ask(tools, builds.assignment, size)
            if not (isinstance(answer, NeedsBuild) and builds.add(answer.requests)):
                break
        if isinstance(answer, Traced) and job.task.digest not in self._too_slow:
            self._add_metrics(tools, job, answer, builds)
        return _trace_from(answer, tools, size)

    def _add_metrics(self, tools: Tools, job: Job, traced: Traced, builds: CandidateBuilds) -> None:
        trace = traced.trace
        wanted = {
            traced.symbols[kernel.name]: kernel
            for kernel in reversed(trace.kernels)  # The metrics are those of each one's longest launch.
            if kernel.name in traced.symbols and kernel.ms >= _WORTH_COUNTING * trace.busy_ms
        }
        if not (wanted and (ncu := self._ncu)):
            return
        command = [str(ncu), *metrics.options(list(wanted))]
        examination = Examination(command=command, counters=True, warm_up_calls=WARM_UP_CALLS, size=trace.size or None)
        log = tools.run(builds, examination, _COUNT_SECONDS).text
        if not log:
            self._too_slow.add(job.task.digest)
        if not (found := metrics.read_log(log)):
            cause = without_folders(metrics.first_error(log))[:300].rstrip(".") if log else "it did not finish"
            trace.notes = [*trace.notes[:4], f"Nsight Compute gave no metrics: {cause}."]
            if "ERR_NVGPUCTRPERM" in log or "Failed to initialize the profiler" in log:
                self._ncu = None
        for symbol, kernel in wanted.items():
            kernel.metrics = found.get(symbol, {})


def trace_eager(tools: Tools, job: Job, size: Size) -> Trace:
    answer = _ask(tools, lambda _: Assignment(job=job, source=""), size)
    return _trace_from(answer, tools, size).model_copy(update={"baseline": "eager"})


def _ask(tools: Tools, assign: Callable[[Path], Assignment], size: Size) -> Traced | NeedsBuild | str:
    """`assign` is given the process's scratch folder. A string is the cause of a failure."""
    with tools.lease(), tools.warm.spawn("kernelagent.sandbox.profiling.kernels:serve", tools.policy) as child:
        assignment = assign(child.scratch)
        with suppress(ChannelClosed, TimeoutError):
            child.channel.send(Tracing(assignment=assignment, size=size))
            answer = child.channel.receive((Traced, NeedsBuild, Failed), 30 + assignment.job.settings.timeout)
            return answer.message if isinstance(answer, Failed) else answer
        return f"the process {child.ending()}"


def _trace_from(answer: Traced | NeedsBuild | str, tools: Tools, size: Size) -> Trace:
    tools.warm.require_open()
    if isinstance(answer, Traced):
        return answer.trace
    cause = answer if isinstance(answer, str) else "it asks for a different build on each start"
    return Trace(size=size, notes=[f"The kernels could not be traced: {cause[:300].rstrip('.')}."])
