"""The libraries of a wheel. The export's check has asked for the same builds, so they come from the cache."""

from kernelagent.errors import MachineError
from kernelagent.export.rendering import Checked
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.request import BuildRequest, Built
from kernelagent.sandbox.harness.protocol import Assignment, Job, NeedsBuild
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed
from kernelagent.sandbox.isolation.processes.warm import Warm
from kernelagent.sandbox.languages import LANGUAGES
from kernelagent.schema.settings import cache_folder

_PROBE_SECONDS = 300


def built_libraries(checked: Checked, *, confined: bool) -> dict[str, bytes]:
    """By the path at which the runtime looks for each. Empty if the candidate's own are not known."""
    from kernelagent.export.runtime.naming import renamed, variant  # It imports torch, which takes seconds.
    from kernelagent.export.runtime.repeats import CALL_KEY_BUILD

    run, candidate, machine = checked.run, checked.attempt.code or "", checked.here.machine
    assignment = Assignment(job=Job(task=run.task, settings=run.settings, kind=machine.kind), source=candidate)
    folder = variant(candidate, tuple(map(int, machine.capability.split("."))) if machine.capability else ())
    wanted, libraries = [], {}
    with Warm(confined=confined) as warm:
        builder = Builder(warm, machine.capability, cache_folder())
        for request in _requests(warm, assignment, Policy(read=builder.toolchain.readable)):
            sources = {"cpp_sources": request.cpp_source, "cuda_sources": request.cuda_source}
            options = request.model_dump(exclude={"cpp_source", "cuda_source"}) | sources
            wanted.append((folder, renamed(candidate, options)))
        if not (wanted or any(language.watcher and language.is_in(candidate) for language in LANGUAGES)):
            return {}
        for place, options in [*wanted, (variant("", ()), renamed("", CALL_KEY_BUILD))]:
            # A candidate may try flags that fail, and then others.
            if isinstance(built := builder.build(BuildRequest.from_call(**options), stock=True), Built):
                libraries[f"{place}/{built.module_name}.so"] = built.library.read_bytes()
    return libraries


def _requests(warm: Warm, assignment: Assignment, policy: Policy) -> list[BuildRequest]:
    with warm.spawn("kernelagent.sandbox.worker.build_probe:serve", policy) as probe:
        try:
            probe.channel.send(assignment)
            return list(probe.channel.receive(NeedsBuild, _PROBE_SECONDS).requests.values())
        except (ChannelClosed, TimeoutError):
            raise MachineError(f"The process that lists the candidate's extensions {probe.ending()}") from None
