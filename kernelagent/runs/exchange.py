"""What is sent to an LLM and what comes back, as a run stores it."""

from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, JsonValue, field_serializer, field_validator
from pydantic_core import PydanticCustomError

MAX_NESTING = 64
"""Of `extra_body`. JSON that is nested 200 deep could be stored, and not read again."""


class EndpointSettings(BaseModel):
    """Which model writes the replies, and how. What is None is left to the server. The key is never among them."""

    model: str | None = None
    base_url: str | None = None
    """Written out without its credentials and query."""
    temperature: float | None = None
    max_tokens: int | None = None
    """The most that one reply may take, reasoning included."""
    reasoning_effort: str | None = None
    context: int | None = None
    """The model's context in tokens. A longer request is not sent."""
    extra_body: dict[str, JsonValue] | None = None
    """Further fields for each request."""
    offline: bool = False
    """The requests are written to files, and not sent."""

    @property
    def label(self) -> str:
        if self.offline:
            return f"offline, for {self.model}" if self.model else "offline"
        return f"{self.model} at {self.base_url}"

    @field_validator("extra_body", mode="before")
    @classmethod
    def _not_too_deep(cls, body: object) -> object:
        level = [body]
        for _ in range(MAX_NESTING + 1):
            inner = (
                each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
            )
            level = list({id(item): item for items in inner for item in items}.values())
        if level:
            raise PydanticCustomError("too_deep", f"it is nested more than {MAX_NESTING} levels deep")
        return body

    @field_serializer("base_url")
    def _without_secrets(self, url: str | None) -> str | None:
        return url and public_url(url)


def public_url(url: str) -> str:
    """The URL without the parts in which a secret may travel."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    """Reasoning included."""
    cost_usd: float | None = None
    """None where the price is not known."""
    estimated: bool = False
    """The server did not count the tokens, so they were estimated from the text."""


class Request(BaseModel):
    """One system message, then user and assistant in turn: some chat templates take nothing else."""

    id: str
    """The attempt's id."""
    number: int
    """Its place among the run's requests, from 1. A given or tuned attempt has an id, but no request."""
    messages: list[Message]
    spent: Usage | None = None
    """On tries that brought no reply to keep. It is added to the reply's usage when that comes."""


class Reply(BaseModel):
    text: str
    """The content, as it arrived."""
    reasoning: str = ""
    """Reasoning that the server sent apart from the content."""
    cut_off: bool = False
    """The server said that it stopped at a length limit, or that its filter stopped it."""
    blocked: bool = False
    """The server's content filter refused the request, or stopped the reply."""
    limit_raised: bool = Field(default=False, exclude=True)
    """It was cut off, and the same request would get more room now."""
    usage: Usage = Usage()
    model: str | None = None
    """Who wrote it, as the server names the model."""
    notes: list[str] = []
    """What the user should know: a setting that the server refused, a prompt that it seems to have shortened."""
