"""The choices that the command line and the Python API have in common."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kernelagent.errors import UsageError
from kernelagent.runs.exchange import EndpointSettings, public_url
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.settings import UserData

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

    def lacks(self, preparation: Preparation) -> str:
        """The options that the run was checked with and that are not given now, in words."""
        had = {"weights": preparation.user_weights, "inputs": preparation.user_inputs}
        return " and ".join(f"{_flag(name)} FILE" for name, used in had.items() if used and not getattr(self, name))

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

    def require_fit_to_begin(self) -> None:
        if self.endpoint.offline and self.replies:
            raise UsageError("A new --offline run has no request to answer yet. Give --replies to `resume` later.")

    def flags(self, stored: EndpointSettings | None) -> list[object]:
        """What `resume` has to be told again."""
        if stored and stored.offline:
            return []
        if self.replies:
            return ["--replies", self.replies]
        return (
            ["--base-url", public_url(stored.base_url)] if stored and stored.base_url and self.endpoint.base_url else []
        )


def author_of(replies: object, **endpoint: object) -> Author:
    return checked(Author, endpoint=checked(EndpointSettings, **endpoint), replies=replies)


def checked(kind: type[Model], **options: object) -> Model:
    """The model of these options, None standing for one that was not given. A bad value names its option."""
    try:
        return kind.model_validate({name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = _flag(str(first["loc"][0]))
        raise UsageError(f"Bad value for {flag}: {first['msg'].replace('Input', 'it', 1)}.") from None


def updated(stored: Model, changes: Model) -> Model:
    """Those of `changes` that were set replace the stored ones."""
    return checked(type(stored), **stored.model_dump() | changes.model_dump(exclude_unset=True))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
