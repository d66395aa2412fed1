"""The confined process that builds one extension, or one precompiled header."""

from kernelagent.sandbox.build import commands, environment, fast, stock, symbols
from kernelagent.sandbox.build.job import Compiled, HeaderJob, Job
from kernelagent.sandbox.build.request import BuildFailure
from kernelagent.sandbox.build.tokens import Unsupported
from kernelagent.sandbox.isolation.processes.channel import Channel


def serve(channel: Channel) -> None:
    job = channel.receive((Job, HeaderJob))
    channel.send(_build(job) if isinstance(job, Job) else _precompile(job))


def _build(job: Job) -> Compiled | BuildFailure:
    environment.enter(job.toolchain, job.capability)
    try:
        if job.headers is None:
            raise Unsupported("a stock build was asked for")
        return fast.Build(job).run() or Compiled(method="fast")
    except Unsupported as reason:
        return stock.build(job) or symbols.check(job) or Compiled(method="stock", reason=str(reason))


def _precompile(job: HeaderJob) -> Compiled | BuildFailure:
    environment.enter(job.toolchain, None)
    outcome = commands.run(commands.precompile(job.toolchain, job.flags))
    return BuildFailure(message=outcome.output[-2000:]) if outcome.failed else Compiled(method="fast")
