"""The choices that the command line and the Python API have in common."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kernelagent.errors import UsageError
from kernelagent.runs.exchange import EndpointSettings, public_url

Model = TypeVar("Model", bound=BaseModel)


class Target(BaseModel):
    """Where code is run. It is never stored, so a run from elsewhere has no say in it."""

    device: str = "auto"
    ray: str | None = None
    unconfined: bool = False

    @property
    def flags(self) -> list[object]:
        """What a later command on the same run has to be told again."""
        device = ["--device", self.device] if self.device != "auto" else []
        return [*device, *(["--ray", self.ray] if self.ray else []), *["--unconfined"] * self.unconfined]


class Author(BaseModel):
    """Who writes the replies: the files at `replies` if given, or else the endpoint."""

    endpoint: EndpointSettings = EndpointSettings()
    replies: Path | None = None

    def flags(self, stored: EndpointSettings | None) -> list[object]:
        """What `resume` has to be told again."""
        if self.replies:
            return ["--replies", self.replies]
        return (
            ["--base-url", public_url(stored.base_url)] if stored and stored.base_url and self.endpoint.base_url else []
        )


def checked(kind: type[Model], **options: object) -> Model:
    """The model of these options, None standing for one that was not given. A bad value names its option."""
    try:
        return kind.model_validate({name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = "--" + str(first["loc"][0]).replace("_", "-")
        raise UsageError(f"Bad value for {flag}: {first['msg'].replace('Input', 'it', 1)}.") from None
