import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from kernelagent.models.workload import messages as m
from kernelagent.models.workload.serve import Runner
from kernelagent.schema.workload import Setting


class Clock:
    """Stands still, except for the time that a test gives to a module's calls."""

    seconds = 0.0

    def perf_counter(self):
        return self.seconds

    def advance(self, seconds):
        self.seconds += seconds

    def charge(self, module, seconds):
        module.register_forward_hook(lambda *_: self.advance(seconds))


@pytest.fixture
def clock(monkeypatch):
    """Blocks are chosen by their time, which on a busy host is chance."""
    monkeypatch.setattr("kernelagent.models.timeline.time", clock := Clock())
    return clock


@pytest.fixture
def runner_of(monkeypatch, clock):
    """A workload's runner, in this process. No time passes in it, so no block is too small to be captured."""
    monkeypatch.setattr(sys, "argv", sys.argv)

    def runner_of(source, *, pretend=False, **terms):
        (file := Path("work.py").resolve()).write_text(source)
        workload = m.Workload.model_construct(file=file, folder=file.parent, kind="cpu", **terms)
        with mock.patch.object(torch, "compile", torch.compile):  # A runner replaces it.
            return Runner(m.Load.model_construct(workload=workload, setting=Setting(name="eager"), pretend=pretend))

    return runner_of
