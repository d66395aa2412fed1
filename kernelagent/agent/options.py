"""The choices that the command line and the Python API have in common."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kernelagent.errors import UsageError
from kernelagent.runs.exchange import EndpointSettings

Model = TypeVar("Model", bound=BaseModel)


class Target(BaseModel):
    """Where code is run. It is never stored, so a run from elsewhere has no say in it."""

    device: str = "auto"
    ray: str | None = None
    unconfined: bool = False


class Author(BaseModel):
    """Who writes the replies: the files at `replies` if given, or else the endpoint."""

    endpoint: EndpointSettings = EndpointSettings()
    replies: Path | None = None


def checked(kind: type[Model], **options: object) -> Model:
    """The model of these options, None standing for one that was not given. A bad value names its option."""
    try:
        return kind.model_validate({name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = "--" + str(first["loc"][0]).replace("_", "-")
        raise UsageError(f"Bad value for {flag}: {first['msg'].replace('Input', 'it', 1)}.") from None
