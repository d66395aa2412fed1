"""How qualification, or a trial, ends early."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelagent.sandbox.harness.protocol import NeedsBuild, Ruling
from kernelagent.schema.verdict import Status, Verdict


class Unfit(Exception):
    """No verdict on this task could be trusted. The text says why."""


class Stop(Exception):
    def __init__(self, outcome: Ruling | NeedsBuild) -> None:
        self.outcome = outcome


def refusal(status: Status, message: str, *, worker_lost: bool = False, doubtful: bool = False) -> Stop:
    return Stop(Ruling(verdict=Verdict(status=status, message=message), worker_lost=worker_lost, doubtful=doubtful))


@contextmanager
def during(preface: str) -> Iterator[None]:
    """The message of a refusal inside starts with these words."""
    try:
        yield
    except Stop as stop:
        if isinstance(stop.outcome, Ruling):
            stop.outcome.verdict.message = preface + stop.outcome.verdict.message
        raise
