"""What went wrong with a request. Servers agree on neither codes nor shapes, so their words are read too."""

import json
import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from kernelagent.agent.llm.endpoint import quirks
from kernelagent.agent.llm.endpoint.settings import Connection
from kernelagent.errors import EndpointError, KernelAgentError, UsageError

_DURATION = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|milliseconds?|s|seconds?|m|minutes?|h|hours?)(?![a-z])"
_ASKS_TO_WAIT = re.compile(rf"(?:try again|retry) (?:in|after) ((?:{_DURATION} ?)+)")


class Failure(Exception):
    """One try that brought no reply."""

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        """The HTTP status, or the one that an error inside a 200 names; None where the transport failed."""
        self.retry_after = retry_after

    @property
    def is_overflow(self) -> bool:
        """The request, with the room that it claims for the reply, is more than the context."""
        return self.status != 429 and not self.is_crowded_out and bool(quirks.OVERFLOW.search(self.message))

    @property
    def is_crowded_out(self) -> bool:
        """llama.cpp's requests share one context. When it is full they all fail, though each would fit."""
        return bool(quirks.SHARED_CONTEXT_FULL.search(self.message))

    @property
    def is_blocked(self) -> bool:
        """A content filter refused this one request. A filter that is down is an outage."""
        return self.status in (None, 400, 403) and not self.is_overflow and bool(quirks.FILTERED.search(self.message))

    @property
    def is_too_large(self) -> bool:
        """For the context, for a proxy, or for the account's tokens per minute."""
        return self.is_overflow or self.status == 413 or bool(quirks.TOO_LARGE.search(self.message))

    @property
    def is_transient(self) -> bool:
        return self.is_crowded_out or self.status in (None, 408, 409, 425, 429) or (self.status or 0) >= 500


class Stated(Failure):
    """The server said what was wrong."""


class Unreachable(Failure):
    """No connection was made."""


class Overdue(Failure):
    """The deadline for one try passed."""


def from_body(body: Any, status: int | None = None, retry_after: str | None = None) -> Failure:
    """The failure that an error body describes."""
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    if status is None and isinstance(body, dict):
        status = _status_inside(body)
    words = _words(body) or "no explanation"
    return Stated(words, status, _seconds(retry_after) or _wait_inside(body, words))


def _status_inside(error: dict[str, Any]) -> int | None:
    code = str(error.get("code"))
    if re.fullmatch(r"[45][0-9][0-9]", code):
        return int(code)
    if code in quirks.RATE_LIMITS or error.get("type") in quirks.RATE_LIMITS:
        return 429
    return 400 if error.get("type") == "invalid_request_error" else None


def _words(body: Any) -> str:
    if isinstance(body, list):
        return "; ".join(map(_words, body))
    if not isinstance(body, dict):
        text = "" if body is None else str(body).strip()
        return "a web page, not an API's answer" if text.startswith("<") else text
    if "msg" in body:  # A validation error, whose other fields repeat the whole request.
        return f"{body.get('loc', '')} {body['msg']}"
    said = body.get("message") or body.get("detail") or body.get("error")
    if not said:
        return json.dumps(body)
    labels = [label for name in ("code", "param") if isinstance(label := body.get(name), str) and label]
    if body.get("type") == "insufficient_quota" and not labels:
        labels = ["insufficient_quota"]
    return _words(said) + (f" ({', '.join(labels)})" if labels else "")


def _seconds(retry_after: str | None) -> float | None:
    if not retry_after:
        return None
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return max(0.0, mktime_tz(date) - time.time()) if date else None


def _wait_inside(body: Any, words: str) -> float | None:
    """Gemini sends no header but a `retryDelay`, and an error inside a stream has only its words."""
    details = body.get("details") if isinstance(body, dict) else None
    delays = (
        [str(each.get("retryDelay")) for each in details if isinstance(each, dict)] if isinstance(details, list) else []
    )
    for text in [*delays, *(asked[1] for asked in _ASKS_TO_WAIT.finditer(words.lower()))]:
        if parts := re.findall(_DURATION, text):
            return sum(float(number) * _unit(name) for number, name in parts)
    return None


def _unit(name: str) -> float:
    return 0.001 if name.startswith(("ms", "milli")) else {"s": 1, "m": 60, "h": 3600}[name[0]]


def lasting_error(failure: Failure, said: str, connection: Connection) -> KernelAgentError | None:
    """The error to stop with if no retry can help. `said` is the failure as the user may see it."""
    status, message, model = failure.status, failure.message, connection.settings.model
    if status == 402 or quirks.NO_CREDIT.search(message):
        return EndpointError(f"The account is out of credit. {said} Add credit, then resume the run.")
    if connection.withheld and (status in (401, 403) or quirks.WRONG_KEY.search(message)):
        return UsageError(f"The server wants a key. {said} {connection.withheld}")
    if status == 401 or quirks.WRONG_KEY.search(message):
        return UsageError(f"The key is missing or was refused. {said} Set OPENAI_API_KEY to a key for this server.")
    if status not in (429, 503) and quirks.NO_MODEL.search(message):
        return UsageError(f"The server has no model {model!r}. {said} Check --model or KERNELAGENT_MODEL.")
    if status == 403:
        return UsageError(f"Access was denied. {said} Check that OPENAI_API_KEY may use {model!r}.")
    if status in (404, 405):
        return UsageError(f"{said} Check --base-url or OPENAI_BASE_URL, which mostly ends in /v1, and --model.")
    if not failure.is_transient:
        return UsageError(
            f"The request was refused. {said} "
            "Check --model, --temperature, --max-tokens, --reasoning-effort and --extra-body."
        )
    return None
