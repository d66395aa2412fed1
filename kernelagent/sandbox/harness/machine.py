"""Describes the machine. Only our own code runs here, unconfined, so that the driver can make its device files."""

import platform
from pathlib import Path

import torch

from kernelagent.sandbox.harness.protocol import Failed
from kernelagent.sandbox.isolation.confinement.policy import host_memory
from kernelagent.sandbox.isolation.processes.channel import Channel
from kernelagent.schema.preparation import Machine


def serve_cpu(channel: Channel) -> None:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    name = models[0].partition(":")[2].strip() if models else platform.machine()
    channel.send(_machine(kind="cpu", name=name, memory_bytes=host_memory(), cores=torch.get_num_threads()))


def serve_cuda(channel: Channel) -> None:
    try:
        gpu = torch.cuda.get_device_properties(0)
    except (AssertionError, RuntimeError) as error:
        channel.send(Failed(status="runtime_error", message=str(error)))
        return
    channel.send(
        _machine(
            kind="cuda",
            name=gpu.name,
            memory_bytes=gpu.total_memory,
            cores=gpu.multi_processor_count,
            capability=f"{gpu.major}.{gpu.minor}",
            cuda=torch.version.cuda,
        )
    )


def _machine(**facts: object) -> Machine:
    return Machine.model_validate({**facts, "torch": str(torch.__version__), "python": platform.python_version()})
