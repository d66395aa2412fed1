"""Gathers a reply from the events of the Chat Completions API or the Responses API, streamed or whole."""

from dataclasses import dataclass, field
from io import StringIO
from typing import Any

from kernelagent.agent.llm.endpoint.failures import Failure, from_body
from kernelagent.agent.llm.endpoint.quirks import FILTERS, LENGTH_LIMITS, SERVER_FAULTS
from kernelagent.prompts.reply import MAX_REPLY_CHARACTERS


@dataclass
class Counts:
    """What the server counted."""

    input: int
    output: int
    cached: int = 0
    cost_usd: float | None = None
    fee_usd: float = 0
    """A router's, where the provider bills the tokens to the user's own key."""


@dataclass
class Transcript:
    text: StringIO = field(default_factory=StringIO)
    reasoning: StringIO = field(default_factory=StringIO)
    finish: str | None = None
    """Why the model stopped. None: it has not, so what there is so far is no reply."""
    counts: Counts | None = None
    model: str | None = None
    service_tier: str | None = None
    events: int = 0
    accepted: bool = False
    """The model is taken to have worked on it, so it is billed even if nothing of that was seen."""
    seconds: float = 0

    @property
    def characters(self) -> int:
        return self.text.tell() + self.reasoning.tell()

    @property
    def too_long(self) -> bool:
        return max(self.text.tell(), self.reasoning.tell()) > MAX_REPLY_CHARACTERS

    @property
    def cut_off(self) -> bool:
        return self.too_long or self.blocked or self.reached_limit

    @property
    def reached_limit(self) -> bool:
        return self.finish in LENGTH_LIMITS

    @property
    def blocked(self) -> bool:
        return (self.finish or "").startswith(FILTERS)

    def add(self, event: dict[str, Any]) -> None:
        kind = _string(event.get("type"))
        if kind == "response.output_text.delta":
            self.text.write(_string(event.get("delta")))
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self.reasoning.write(_string(event.get("delta")))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._add_response(_object(event.get("response")))
        elif event.get("object") == "response":
            self._add_response(event)
        elif "choices" in event or "usage" in event:
            self._add_chat(event)
        elif event.get("detail") or (event.get("message") and not kind):
            raise from_body(event)

    def _add_chat(self, event: dict[str, Any]) -> None:
        self._add_totals(event)
        for choice in _objects(event.get("choices"))[:1]:
            if choice.get("error"):
                raise from_body(choice)
            part = _object(choice.get("delta") or choice.get("message"))
            self.reasoning.write(_string(part.get("reasoning_content")) or _string(part.get("reasoning")))
            self.text.write(_text(part.get("content")) or _string(part.get("refusal")))
            finish = _string(choice.get("finish_reason")).lower()
            if finish in SERVER_FAULTS:
                raise Failure(f"the reply broke off ({finish})")
            self.finish = finish or self.finish or ("stop" if "message" in choice and "delta" not in choice else None)

    def _add_response(self, response: dict[str, Any]) -> None:
        self._add_totals(response)
        if response.get("error") or response.get("status") == "failed":
            raise from_body(response.get("error"))
        if not self.text.tell():
            for item in _objects(response.get("output")):
                if item.get("type") == "message":
                    self.text.write(_text(item.get("content")))
        self.finish = _string(_object(response.get("incomplete_details")).get("reason")) or "stop"

    def _add_totals(self, event: dict[str, Any]) -> None:
        self.model = _string(event.get("model")) or self.model
        self.service_tier = _string(event.get("service_tier")) or self.service_tier
        usage = _object(event.get("usage"))
        read = _count(usage.get("prompt_tokens") or usage.get("input_tokens"))
        written = _count(usage.get("completion_tokens") or usage.get("output_tokens"))
        if not read and not written:
            return
        details = _object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        cost, fee = _bill(usage)
        self.counts = Counts(
            input=read,
            # Some servers leave the reasoning out of the completion's count, but not out of the total.
            output=max(written, _count(usage.get("total_tokens")) - read),
            cached=min(read, _count(details.get("cached_tokens"))),
            cost_usd=cost,
            fee_usd=fee,
        )


def _bill(usage: dict[str, Any]) -> tuple[float | None, float]:
    """What the tokens cost, and the fee on top. With the user's own key, OpenRouter's `cost` is only its fee."""
    cost = _dollars(usage.get("cost"))
    upstream = _dollars(_object(usage.get("cost_details")).get("upstream_inference_cost"))
    is_own_key = usage.get("is_byok", (upstream or 0) > (cost or 0))
    return (upstream, cost or 0) if is_own_key else (cost, 0)


def _dollars(value: Any) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < 1e9 else None


def _text(content: Any) -> str:
    return _string(content) or "".join(_string(part.get("text")) for part in _objects(content))


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
