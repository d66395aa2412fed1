"""Options that go together, declared once for all the commands that take them."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from kernelagent.cli import options as o
from kernelagent.errors import UsageError

if TYPE_CHECKING:
    from kernelagent.agent.options import Author, Target
    from kernelagent.runs.batch.record import Limits
    from kernelagent.runs.record import Budget, Steering
    from kernelagent.schema.settings import JudgeSettings


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Typer takes one parameter for each option. To it, each dataclass that `command` takes becomes its fields."""
    own = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    parameters = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for each in (inspect.signature(own[name].annotation).parameters.values() if name in groups else [own[name]])
    ]

    @functools.wraps(command)
    def flat(**options: Any) -> None:
        gathered = {
            name: own[name].annotation(**{field.name: options.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**options, **gathered)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat


@dataclass
class Writing:
    model: o.Model = None
    base_url: o.BaseUrl = None
    temperature: o.Temperature = None
    max_tokens: o.MaxTokens = None
    reasoning_effort: o.Effort = None
    context: o.Context = None
    extra_body: o.ExtraBody = None
    offline: o.Offline = False
    replies: o.Replies = None

    def author(self) -> "Author":
        from kernelagent.agent.options import author_of

        try:
            extra = None if self.extra_body is None else json.loads(self.extra_body)
        except RecursionError:
            raise UsageError("Bad value for --extra-body: it is nested far too deep.") from None
        except ValueError as error:
            raise UsageError(f"--extra-body takes a JSON object, such as '{{\"top_p\": 0.9}}': {error}.") from None
        if self.replies and self.replies[1:]:
            raise UsageError("--replies takes one path. Put the files into one folder, and give that.")
        return author_of(**vars(self) | {"extra_body": extra, "replies": self.replies[0] if self.replies else None})


@dataclass
class Guiding:
    hint: o.Hints = None
    templates: o.Templates = None

    def steering(self, start_from: o.StartFrom = None) -> "Steering":
        from kernelagent.agent.steering import read_steering

        return read_steering(self.hint or [], start_from or [], self.templates)


@dataclass
class Spending:
    attempts: o.Attempts = None
    variants: o.Variants = None
    max_cost: o.MaxCost = None
    max_minutes: o.MaxMinutes = None

    def budget(self) -> "Budget":
        from kernelagent.agent.options import checked
        from kernelagent.runs.record import Budget

        return checked(Budget, **asdict(self))


@dataclass
class BatchSpending:
    task_cost: o.TaskCost = None
    task_minutes: o.TaskMinutes = None
    max_requests: o.MaxRequests = None

    def limits(self, spending: Spending) -> "Limits":
        from kernelagent.agent.options import checked
        from kernelagent.runs.batch.record import Limits

        return checked(Limits, **asdict(spending), **asdict(self))


@dataclass
class Judging:
    precision: o.Precision = "strict"
    mode: o.Mode = "eval"
    dtype: o.Dtype = None
    baseline: o.Baseline = None
    frozen_weights: o.FrozenWeights = False
    timeout: o.Timeout = None

    def settings(self, baseline: str = "best") -> "JudgeSettings":
        from kernelagent.agent.options import checked
        from kernelagent.schema.settings import JudgeSettings

        return checked(JudgeSettings, **asdict(self) | {"baseline": self.baseline or baseline})


@dataclass
class Tensors:
    weights: o.Weights = None
    weights_prefix: o.WeightsPrefix = None
    inputs: o.Inputs = None


@dataclass
class OneDevice:
    device: o.Device = "auto"
    unconfined: o.Unconfined = False

    def target(self) -> "Target":
        from kernelagent.agent.options import Target, checked

        return checked(Target, **asdict(self))


@dataclass
class Devices(OneDevice):
    device: o.Devices = "auto"
    ray: o.Ray = None


@dataclass
class OneDeviceAndTensors(OneDevice, Tensors):
    pass


@dataclass
class DevicesAndTensors(Devices, Tensors):
    pass


@dataclass
class Reopening(DevicesAndTensors):
    """What a stored run has to be told again."""

    device: o.RunDevices = "auto"
