"""A task, and a kernel that is right for it. Any verdict on that but `ok` is the machine's fault."""

import secrets

from kernelagent.sandbox.languages import languages_for
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task

SETTINGS = JudgeSettings(baseline="eager")
"""The user's type, time limit and baselines are for the user's own tasks."""
_TASK = """\
# kernelagent's check of the machine.
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x + x


def get_inputs():
    return [torch.randn(64, 64)]
"""
_MARK = secrets.token_hex(8)
"""Keeps an earlier command's build from standing in for a compiler that has broken since."""


def task(number: int) -> Task:
    return Task(filename=f"known_good_{number}.py", source=_TASK)


def candidate(kind: str, language: str | None = None) -> str:
    return languages_for(kind, language)[0].known_good.replace("{mark}", _MARK)


def is_its_task(task: Task) -> bool:
    return task.source == _TASK
