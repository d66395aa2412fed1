"""The command line in the test's own process, where it starts at once and can use the evaluator that is warm."""

import io
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from kernelagent.cli import main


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


class Lent:
    """A real evaluator in place of those that commands open, with a record of its use. Tasks stay prepared."""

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

    def release(self, task):
        pass
