"""The options of the command line and the keywords of the Python API, checked and sorted by what they govern."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelagent.agent.steering import read_steering
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Limits
from kernelagent.runs.exchange import EndpointSettings, public_url
from kernelagent.runs.record import Budget, Steering
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.settings import JudgeSettings, UserData

Model = TypeVar("Model", bound=BaseModel)


class Target(BaseModel):
    """Where code is run, and on whose tensors. It is never stored, so a run from elsewhere has no say in it."""

    device: str = "auto"
    ray: str | None = None
    unconfined: bool = False
    weights: Path | None = None
    weights_prefix: str = ""
    inputs: Path | None = None

    @property
    def data(self) -> UserData | None:
        if self.weights_prefix and not self.weights:
            raise UsageError("--weights-prefix says where in --weights FILE the task's weights are. Pass that too.")
        if not (self.weights or self.inputs):
            return None
        return UserData(weights=self.weights, prefix=self.weights_prefix, inputs=self.inputs)

    @property
    def flags(self) -> list[object]:
        """What a later command on the same run has to be told again."""
        flags: list[object] = []
        for name, value in self.model_dump(exclude_defaults=True).items():
            flags += [_flag(name)] if value is True else [_flag(name), value]
        return flags

    def lacks(self, preparation: Preparation) -> list[str]:
        """The options for the tensors that the run was checked on, and that are not given now."""
        had = {"weights": preparation.user_weights, "inputs": preparation.user_inputs}
        return [_flag(name) for name, used in had.items() if used and not getattr(self, name)]

    def adds_to(self, preparation: Preparation) -> bool:
        return bool((self.weights and not preparation.user_weights) or (self.inputs and not preparation.user_inputs))

    def require_no_data(self) -> None:
        if self.data:
            raise UsageError("--weights and --inputs are the tensors of one task. Give a single task or run.")


class Author(BaseModel):
    """Who writes the replies: the files at `replies` if given, or else the endpoint, which may be offline."""

    endpoint: EndpointSettings = EndpointSettings()
    replies: Path | None = None

    def is_offline(self, stored: EndpointSettings | None) -> bool:
        """An offline run stays so, until it is given a model or a URL and no word of files."""
        goes_online = (self.endpoint.model or self.endpoint.base_url) and not self.replies
        return self.endpoint.offline or bool(stored and stored.offline and not goes_online)

    def flags(self, stored: EndpointSettings | None) -> list[object]:
        """What `resume` has to be told again."""
        if stored and stored.offline:
            return []
        if self.replies:
            return ["--replies", self.replies]
        return (
            ["--base-url", public_url(stored.base_url)] if stored and stored.base_url and self.endpoint.base_url else []
        )


class Options(BaseModel):
    settings: JudgeSettings = JudgeSettings()
    target: Target = Target()
    author: Author = Author()
    limits: Limits = Limits()
    """Only those that were given are set, so that the others stay as they were on a resume."""
    steering: Steering = Steering()
    run_dir: Path | None = None
    dry_run: bool = False

    @property
    def budget(self) -> Budget:
        """The limits, for a single run."""
        if self.limits.model_fields_set - Budget.model_fields.keys():
            raise UsageError("--task-cost, --task-minutes and --max-requests are for a batch, not for a single run.")
        return Budget(**self.limits.model_dump(exclude_unset=True))


def read_options(default_baseline: str, /, **given: Any) -> Options:
    """Each keyword is named for the field that it sets. None stands for an option that was not given."""
    given["baseline"] = given.get("baseline") or default_baseline
    given["endpoint"] = checked(EndpointSettings, **given)
    steering = read_steering(given.get("hint") or [], given.get("start_from") or [], given.get("templates"))
    return checked(
        Options,
        settings=checked(JudgeSettings, **given),
        target=checked(Target, **given),
        author=checked(Author, **given),
        limits=checked(Limits, **given),
        steering=checked(Steering, **dict(steering) | {"language": given.get("language")}),
        run_dir=given.get("run_dir") or None,
        dry_run=given.get("dry_run"),
    )


def checked(kind: type[Model], **options: object) -> Model:
    """The model of those options that are its fields. A bad value names its option."""
    try:
        return kind.model_validate({name: options[name] for name in kind.model_fields if options.get(name) is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = _flag(str(first["loc"][0]))
        raise UsageError(f"Bad value for {flag}: {first['msg'].replace('Input', 'it', 1)}.") from None


def updated(stored: Model, changes: Model) -> Model:
    """Those of `changes` that were set replace the stored ones."""
    return checked(type(stored), **stored.model_dump() | changes.model_dump(exclude_unset=True))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
