"""A run as data: everything that its folder holds, and what follows from that."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from kernelagent.errors import UsageError
from kernelagent.runs import ranking
from kernelagent.runs.exchange import EndpointSettings, Reply, Request, Usage
from kernelagent.sandbox import languages
from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.profile import Trace
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict

FORMAT = 2
"""Raised only when an older version would misread a run. New fields with defaults don't raise it."""

Goal = Literal["first", "repair", "improve", "given", "tune"]
Stop = Literal["attempts", "cost", "minutes", "replies", "floor", "stalled", "waiting"]


class Budget(BaseModel):
    """Totals for the whole run, however often it is resumed."""

    attempts: int = Field(default=10, ge=1, le=100_000)
    """LLM replies."""
    max_cost: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """US dollars. No request is sent once this much is spent."""
    max_minutes: float | None = Field(default=None, gt=0, le=1e6)
    """A reply under way at the limit is dropped; one that has arrived is still judged."""
    variants: int = Field(default=16, ge=0, le=10_000)
    """Settings of candidates' own constants to try. They cost no reply."""
    at_once: bool = False
    """The attempts that are left make one round, since a batch hands them out round by round."""

    def exceeds(self, other: "Budget") -> bool:
        """In any limit on the replies."""
        limits = ("attempts", "max_cost", "max_minutes")
        return any((getattr(self, limit) or math.inf) > (getattr(other, limit) or math.inf) for limit in limits)


class Steering(BaseModel):
    """What the user adds to the search."""

    hints: list[str] = []
    templates: dict[str, str] = {}
    """The text of each of the user's own prompt templates, by the name of the one that it replaces."""
    start_from: list[str] = []
    """The source of each candidate to judge before the next request, and to build on."""
    language: languages.Choice | None = None
    """What kernels are asked for on a GPU. None: it was never said, so CUDA."""

    def plus(self, more: "Steering") -> "Steering":
        """Hints and candidates add up, and the rest replaces. An empty hint drops those before it."""
        hints: list[str] = []
        for hint in [*self.hints, *more.hints]:
            hints = [*hints, hint] if hint else []
        return Steering(
            hints=list(dict.fromkeys(hints)),
            templates=more.templates or self.templates,
            start_from=list(dict.fromkeys([*self.start_from, *more.start_from])),
            language=more.language or self.language,
        )


class Terms(BaseModel):
    """What the headers of a run and of a batch have in common."""

    format: int = FORMAT
    version: str
    """The kernelagent that began it."""
    created: AwareDatetime
    settings: JudgeSettings
    endpoint: EndpointSettings | None = None
    """None while every reply has come from files."""
    steering: Steering = Steering()
    seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    """Spent on the search so far."""


class Header(Terms):
    """`run.json`."""

    task: str
    """The task's file, under `task/`."""
    helpers: list[str] = []
    """The modules that it imports, under `task/`."""
    budget: Budget
    bench: int = Field(default=1, ge=1)
    """Which bench's verdicts count."""
    stop: Stop | None = None
    """Why the search ended. None: it is under way, or was cut short."""
    renewed: int = Field(default=0, ge=0)
    """The last attempt's number when the user last raised the budget, steered or changed the model."""


class Bench(BaseModel):
    """A machine, and what was learnt of the task on it. Verdicts are compared only within one bench."""

    machine: Machine
    preparation: Preparation
    trace: Trace | None = None
    """The best baseline's kernels. They are traced before the first request."""


class Plan(BaseModel):
    """Why an attempt was made."""

    number: int = Field(ge=1)
    """Its place in the run."""
    round: int = Field(ge=0)
    """One that was given or tuned has the round that it follows."""
    width: int = Field(default=1, ge=1)
    """How many requests its round was planned with."""
    goal: Goal
    parent: str | None = None
    """The attempt whose code it sets out to repair, improve or tune."""
    partner: str | None = None
    """An attempt of another idea, whose faster kernels an improvement may take over."""
    direction: int = Field(default=0, ge=0)
    """Tells apart the requests that have the same goal and parent."""
    constants: dict[str, str] = {}
    """Those that tuning has changed, with their new values."""

    @property
    def id(self) -> str:
        return f"{self.number:03}"

    @property
    def asked(self) -> bool:
        """Whether its code is an LLM's reply, and counts against the budget of attempts."""
        return self.goal not in ("given", "tune")


class SweepPoint(BaseModel):
    """An attempt's code with other values for some of its constants."""

    constants: dict[str, str]
    verdict: Verdict
    recheck: Verdict | None = None
    """The fastest of a sweep is measured again before it is kept."""

    @property
    def result(self) -> Verdict:
        return self.recheck or self.verdict


class Attempt(Plan):
    """The fields are filled in this order, so the first None shows how far it got. One not `asked` begins at `code`."""

    request: Request | None = None
    reply: Reply | None = None
    code: str | None = None
    """The candidate. It stays None if the reply holds none."""
    verdict: Verdict | None = None
    recheck: Verdict | None = None
    """A winner's second verdict, on a new seed."""
    trace: Trace | None = None
    """Its kernels, if a later request has set out to improve it."""
    variants: list[SweepPoint] = []
    """What its sweep has tried. One that is kept becomes an attempt of its own as well."""

    @property
    def result(self) -> Verdict | None:
        """The verdict that counts."""
        return self.recheck or self.verdict

    @property
    def judged(self) -> bool:
        return self.verdict is not None and self.verdict.status != "harness_error"

    @property
    def is_correct(self) -> bool:
        return self.result is not None and self.result.fastest_ms is not None

    @property
    def is_drop_in(self) -> bool:
        """Correct, and not known to lack anything."""
        return self.is_correct and self.result is not None and self.result.drop_in is not False


class Run(BaseModel):
    folder: Path
    header: Header
    task: Task
    bench: Bench
    attempts: list[Attempt] = []

    @property
    def settings(self) -> JudgeSettings:
        return self.header.settings

    @property
    def machine(self) -> Machine:
        return self.bench.machine

    @property
    def preparation(self) -> Preparation:
        return self.bench.preparation

    @property
    def answered(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.reply]

    @property
    def pending(self) -> list[Attempt]:
        """Those whose request is stored, and whose reply has not come."""
        return [attempt for attempt in self.attempts if attempt.request and not attempt.reply]

    @property
    def arrived(self) -> list[Attempt]:
        """Those that can be judged: the answered, the given and the tuned."""
        return [attempt for attempt in self.attempts if attempt.reply or not attempt.asked]

    @property
    def last_number(self) -> int:
        return max((attempt.number for attempt in self.attempts), default=0)

    @property
    def last_round(self) -> int:
        return max((attempt.round for attempt in self.attempts), default=0)

    @property
    def best(self) -> Attempt | None:
        return best_of(self.attempts)

    @property
    def usage(self) -> Usage:
        return total_usage(attempt.reply.usage for attempt in self.attempts if attempt.reply)

    def attempt(self, id: str) -> Attempt:
        """The attempt with this id. Leading zeros may be left out."""
        for attempt in self.attempts:
            if attempt.id.lstrip("0") == id.lstrip("0"):
                return attempt
        known = f"They run from {self.attempts[0].id} to {self.attempts[-1].id}" if self.attempts else "It has none"
        raise UsageError(f"{self.folder} has no attempt {id!r}. {known}.")

    def parent_code(self, plan: Plan) -> str | None:
        """What its reply may give edits to."""
        return next((each.code for each in self.attempts if each.id == plan.parent), None)

    def untuned(self, attempt: Attempt) -> Attempt:
        """The attempt whose sweep gave this one, or else itself."""
        return next((each for each in self.attempts if attempt.goal == "tune" and each.id == attempt.parent), attempt)


def total_usage(usages: Iterable[Usage]) -> Usage:
    """The cost is that of those whose price is known."""
    parts = list(usages)
    costs = [part.cost_usd for part in parts if part.cost_usd is not None]
    return Usage(
        input_tokens=sum(part.input_tokens for part in parts),
        output_tokens=sum(part.output_tokens for part in parts),
        cost_usd=sum(costs) if costs else None,
        estimated=any(part.estimated for part in parts),
    )


def entries(attempts: list[Attempt]) -> list[ranking.Entry]:
    """For ranking: the drop-ins, or else all that are correct."""
    chosen = [each for each in attempts if each.is_drop_in] or attempts
    return [
        ranking.Entry(each.id, each.result, {match.against: match for match in each.verdict.matches})
        for each in chosen
        if each.is_correct and each.result and each.verdict
    ]


def best_of(attempts: list[Attempt]) -> Attempt | None:
    leader = ranking.leader(entries(attempts))
    return next((attempt for attempt in attempts if leader and attempt.id == leader.id), None)
