"""What `--json` prints and the Python API returns."""

from pathlib import Path

from pydantic import BaseModel

from kernelagent.runs.exchange import EndpointSettings, Usage
from kernelagent.runs.record import Run, Stop
from kernelagent.schema.preparation import Machine
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.verdict import Verdict


class Findings(BaseModel):
    """What a run and a dry run have in common."""

    run: Path | None
    task: str
    """The task file's name."""
    machine: Machine
    settings: JudgeSettings
    endpoint: EndpointSettings | None
    """The model and its settings, as last given. None if every reply came from files."""
    models: list[str]
    """Those that wrote the replies, as the server names them."""
    attempts: list[Verdict]
    """One for each reply, in the order requested. An attempt that has not been judged yet is left out."""
    given: list[Verdict] = []
    """Of the candidates that the user brought."""
    tuned: list[Verdict] = []
    """Of the variants that tuning has kept."""
    best: Verdict | None
    usage: Usage
    stop: Stop | None
    """Why the search ended. None: it is under way, or was cut short."""

    @property
    def verdicts(self) -> list[Verdict]:
        return [*self.attempts, *self.given, *self.tuned]


class Result(Findings):
    run: Path
    """The run's folder. If there is a best candidate, it is `best.py` in there."""


class Replay(Result):
    """`machine` and the verdicts are those of the replay."""

    recorded: list[Verdict | None]
    """What the run holds for each of `attempts`, then of `given` and `tuned`; None if it was never judged."""
    changed: list[str]
    """The ids of the attempts whose status differs."""


def models_of(run: Run) -> list[str]:
    return list(dict.fromkeys(each.reply.model for each in run.attempts if each.reply and each.reply.model))


def result_of(run: Run) -> Result:
    best = run.best
    return Result(
        run=run.folder,
        task=run.task.filename,
        machine=run.machine,
        settings=run.settings,
        endpoint=run.header.endpoint,
        models=models_of(run),
        attempts=[attempt.result for attempt in run.attempts if attempt.result and attempt.asked],
        given=[attempt.result for attempt in run.attempts if attempt.result and attempt.goal == "given"],
        tuned=[attempt.result for attempt in run.attempts if attempt.result and attempt.goal == "tune"],
        best=best.result if best else None,
        usage=run.usage,
        stop=run.header.stop,
    )
