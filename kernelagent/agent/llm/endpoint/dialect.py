"""How a request is worded for one server, learnt from what the server refuses."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from kernelagent.agent.llm.endpoint.failures import Failure
from kernelagent.runs.exchange import EndpointSettings, Message

_REFUSED = re.compile(
    r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed)|extra|deprecated", re.I
)
_RESPONSES_ONLY = re.compile(
    r"v1/responses|responses api|not a chat model"
    r"|chatCompletion operation does not work|requested operation is unsupported",  # Azure
    re.I,
)
_NO_SYSTEM = re.compile(r"system (role|message|prompt)|'system'|developer instruction|roles must alternate", re.I)
_NO_STREAM = re.compile(r"\bstream(ing)?\b", re.I)

_CHANGES = {
    "chat": "This model answers only on the Responses API, so that is used.",
    "max_tokens": "The server wants max_completion_tokens in place of max_tokens.",
    "stream_options": "The server refuses stream_options, so tokens may have to be estimated.",
    "stream": "The server does not stream this model, so each reply comes whole.",
    "system": "The model takes no system message, so its text opens the first user message.",
    "temperature": "The server refuses --temperature for this model, so it is left out.",
    "reasoning_effort": "The server refuses --reasoning-effort for this model, so it is left out.",
    "effort_ignored": "This server ignores --reasoning-effort, so it is left out. To have the model reason, give "
    "Anthropic's `thinking` field in --extra-body.",
}
_HOSTS_THAT_IGNORE_EFFORT = ("api.anthropic.com",)


@dataclass(frozen=True)
class Dialect:
    refused: frozenset[str] = frozenset()
    """Keys of `_CHANGES`."""

    @classmethod
    def known_of(cls, settings: EndpointSettings) -> "Dialect":
        """What no refusal would ever teach."""
        ignores = settings.reasoning_effort and urlsplit(settings.base_url or "").hostname in _HOSTS_THAT_IGNORE_EFFORT
        return cls(frozenset({"effort_ignored"} if ignores else ()))

    @property
    def uses_responses(self) -> bool:
        return "chat" in self.refused

    @property
    def notes(self) -> list[str]:
        """Where the requests differ from the settings that the run records."""
        return [
            _CHANGES[name] for name in ("temperature", "reasoning_effort", "effort_ignored") if name in self.refused
        ]

    def body(self, settings: EndpointSettings, messages: list[Message]) -> dict[str, Any]:
        """Holds only what is needed or was set, since some servers refuse any field that they don't know."""
        turns = self._turns(messages)
        effort = None if self.refused & {"reasoning_effort", "effort_ignored"} else settings.reasoning_effort
        stream = "stream" not in self.refused
        body: dict[str, Any] = {"model": settings.model, "stream": stream, "temperature": settings.temperature}
        if self.uses_responses:
            body |= {"input": turns, "max_output_tokens": settings.max_tokens, "store": False}
            body["reasoning"] = {"effort": effort} if effort else None
        else:
            body |= {"messages": turns, "reasoning_effort": effort}
            body["max_completion_tokens" if "max_tokens" in self.refused else "max_tokens"] = settings.max_tokens
            body["stream_options"] = {"include_usage": True} if stream else None
        kept = {name: value for name, value in body.items() if value is not None and name not in self.refused}
        return kept | (settings.extra_body or {})

    def _turns(self, messages: list[Message]) -> list[dict[str, str]]:
        turns: list[dict[str, str]] = []
        for message in messages:
            role = "user" if message.role == "system" and "system" in self.refused else message.role
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += "\n\n" + message.content
            else:
                turns.append({"role": role, "content": message.content})
        return turns

    def objection(self, failure: Failure, body: dict[str, Any]) -> str | None:
        """What the server objects to in `body`, if the request can do without it."""
        if failure.is_overflow or failure.status not in (None, 400, 404, 422, 500):
            return None
        message = failure.message
        named = {"chat": _RESPONSES_ONLY.search(message), "system": _NO_SYSTEM.search(message)}
        if _REFUSED.search(message) or "stream_options" in message:
            named |= {name: re.search(name, message) for name in ("stream_options", "temperature") if name in body}
            if "max_tokens" in body:
                named["max_tokens"] = re.search("max_completion_tokens", message)
            # A level that the model lacks is the user's to correct; a model with no levels needs none.
            if body.keys() & {"reasoning_effort", "reasoning"} and "value" not in message.lower():
                named["reasoning_effort"] = re.search(r"reasoning[_.]?effort", message, re.I)
            named["stream"] = _NO_STREAM.search(message)
        return next((name for name, found in named.items() if found and name not in self.refused), None)

    def without(self, name: str) -> "Dialect":
        return Dialect(self.refused | {name})


def describe_change(name: str) -> str:
    return _CHANGES[name]
