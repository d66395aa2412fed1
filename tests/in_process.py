"""The command line in the test's own process, where it starts at once and can use the evaluator that is warm."""

import functools
import io
import subprocess
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from kernelagent.cli import main
from kernelagent.sandbox.devices import known_good
from kernelagent.schema.task import Task


def call(*arguments):
    """The exit status, the standard output and the standard error."""
    with (
        mock.patch("signal.signal"),
        mock.patch("sys.argv", ["kernelagent", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code, output.getvalue(), errors.getvalue()


def command(*arguments):
    """As `sample_runs.kernelagent` gives it."""
    return subprocess.CompletedProcess(arguments, *call(*arguments))


class Lent:
    """A real evaluator in place of those that commands open, with a record of its use. Tasks stay prepared.

    The guard's verdict and the traces are the same for every command, so each is made once.
    """

    def __init__(self, evaluator, monkeypatch):
        self.evaluator, self.opened, self.prepared = evaluator, [], set()
        monkeypatch.setattr("kernelagent.sandbox.devices.opening.open_evaluator", self._open)

    def __getattr__(self, name):
        return getattr(self.evaluator, name)

    def _open(self, device, settings, **options):
        self.opened.append({"device": device, "settings": settings, **options})
        return nullcontext(self)

    def prepare(self, task):
        self.prepared.add(task.filename)
        return self.evaluator.prepare(task)

    def evaluate(self, task, source, seed, **options):
        if known_good.is_its_task(task):  # Each process marks the kernel as its own.
            return _once(self.evaluator.evaluate, task.model_dump_json(), known_good.candidate("cpu"), 0, quick=True)
        return self.evaluator.evaluate(task, source, seed, **options | {"quick": True})

    def trace(self, task, source=None):
        return _once(self.evaluator.trace, task.model_dump_json(), source)

    def release(self, task):
        pass


@functools.cache
def _once(method, task, *arguments, **options):
    return method(Task.model_validate_json(task), *arguments, **options)
