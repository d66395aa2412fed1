"""Runs a workload for the first time, and remembers on this machine where it is and what it needs.

That run is not confined. So only a file that the user names gets it, and a stored run has no say in which.
"""

import os
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from kernelagent.errors import TaskError, UsageError
from kernelagent.models.workload.messages import Failure, FirstRun, Workload
from kernelagent.sandbox.devices.gpus import Gpu
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed
from kernelagent.sandbox.isolation.processes.interpreter import start_interpreter
from kernelagent.schema.baselines import Level
from kernelagent.schema.settings import cache_folder
from kernelagent.schema.workload import Survey
from kernelagent.tasks.files import read_source


class Remembered(BaseModel):
    workload: Workload
    output: Path | None
    force: bool = False


def first_run(file: Path, level: Level, gpu: Gpu | None) -> Workload:
    read_source(file)
    variables = dict(os.environ, CUDA_VISIBLE_DEVICES=gpu.uuid if gpu else "")
    with tempfile.TemporaryFile() as output:
        process, channel = start_interpreter("kernelagent.models.workload.first_run", variables, output)
        with process, closing(channel):
            try:
                channel.send(FirstRun(file=file.resolve(), folder=Path.cwd(), level=level))
                answer = channel.receive((Workload, Failure))
            except ChannelClosed:
                output.seek(0)
                answer = Failure(message=f"Its process ended.\n{output.read()[-1000:].decode(errors='replace')}")
            finally:
                process.kill()
    if isinstance(answer, Failure):
        raise TaskError(f"{file} cannot be used. {answer.message}")
    return answer


def remember(survey: Survey, known: Remembered) -> None:
    with suppress(OSError):  # A later command then asks for --workload.
        _place(survey).parent.mkdir(parents=True, exist_ok=True)
        _place(survey).write_text(known.model_dump_json())


def recall(survey: Survey) -> Remembered | None:
    with suppress(OSError, ValidationError):
        known = Remembered.model_validate_json(_place(survey).read_bytes())
        return known if known.workload.file.is_file() else None
    return None


def unknown(survey: Survey) -> UsageError:
    return UsageError(
        f"The kernels are tried in the workload, which is not stored with a run. Pass --workload {survey.workload}."
    )


def _place(survey: Survey) -> Path:
    return cache_folder() / "workloads" / f"{survey.id}.json"
