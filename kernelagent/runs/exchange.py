"""What is sent to an LLM and what comes back, as a run stores it."""

from typing import Literal

from pydantic import BaseModel


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class Request(BaseModel):
    """One system message, then user and assistant in turn: some chat templates take nothing else."""

    id: str
    """The attempt's id."""
    number: int
    """The attempt's place in the run, from 1."""
    messages: list[Message]


class Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    """Reasoning included."""
    cost_usd: float | None = None
    """None where the price is not known."""
    estimated: bool = False
    """The server did not count the tokens, so they were estimated from the text."""


class Reply(BaseModel):
    text: str
    """The content, as it arrived."""
    reasoning: str = ""
    """Reasoning that the server sent apart from the content."""
    cut_off: bool = False
    """The server said that it stopped at a length limit."""
    usage: Usage = Usage()
    model: str | None = None
    """Who wrote it, as the server names the model."""
