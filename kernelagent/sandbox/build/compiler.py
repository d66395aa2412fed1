"""The confined process that builds one extension."""

from kernelagent.sandbox.build import environment, stock, symbols
from kernelagent.sandbox.build.job import Compiled, Job
from kernelagent.sandbox.processes.channel import Channel


def serve(channel: Channel) -> None:
    job = channel.receive(Job)
    environment.enter(job.toolchain, job.capability)
    channel.send(stock.build(job) or symbols.check(job) or Compiled(method="stock"))
