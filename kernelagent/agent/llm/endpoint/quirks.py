"""All that sets one server apart from another: how it wants to be asked, and the words that it answers in.

A server that wants requests in another form gets a `Quirk`. One that words an error or an ending in a new way gets its
words added to a pattern or a list below.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Body = dict[str, Any]


@dataclass(frozen=True)
class Quirk:
    """A change to every request, from the time that a server shows the need for it."""

    told: str
    """To the user, once."""
    change: Callable[[Body], Body]
    """Of a Chat Completions body."""
    signs: tuple[str, ...] = ()
    """Patterns that the server's refusal matches, all of them."""
    hosts: tuple[str, ...] = ()
    """Those that have it, and would never say so."""
    drops_a_setting: bool = False
    """Then `told` is stored with each reply, since the run records that setting."""


def _without(*fields: str) -> Callable[[Body], Body]:
    return lambda body: {name: value for name, value in body.items() if name not in fields}


def _renamed(**names: str) -> Callable[[Body], Body]:
    return lambda body: {names.get(name, name): value for name, value in body.items()}


def _system_as_user(body: Body) -> Body:
    match body["messages"]:
        case [{"role": "system", "content": system}, first, *rest]:
            return body | {"messages": [first | {"content": f"{system}\n\n{first['content']}"}, *rest]}
    return body


def _for_responses(body: Body) -> Body:
    rename = _renamed(messages="input", max_tokens="max_output_tokens", max_completion_tokens="max_output_tokens")
    reasoning = {"reasoning": {"effort": body["reasoning_effort"]}} if "reasoning_effort" in body else {}
    return rename(_without("stream_options", "reasoning_effort")(body)) | reasoning | {"store": False}


_REFUSED = r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed)|extra|deprecated"

NO_STREAM = Quirk(
    "The server does not stream this model, so each reply comes whole.",
    _without("stream", "stream_options"),
    signs=(_REFUSED, r"\bstream(ing)?\b"),
)
NEWER_LIMIT = Quirk(
    "The server wants max_completion_tokens in place of max_tokens.",
    _renamed(max_tokens="max_completion_tokens"),
    signs=(_REFUSED, "max_completion_tokens"),
)
QUIRKS = (
    Quirk(
        "This model answers only on the Responses API, so that is used.",
        _for_responses,
        signs=(
            r"v1/responses|responses api|not a chat model"
            r"|chatCompletion operation does not work|requested operation is unsupported",  # Azure
        ),
    ),
    Quirk(
        "The model takes no system message, so its text opens the first user message.",
        _system_as_user,
        signs=(r"system (role|message|prompt)|'system'|developer instruction|roles must alternate",),
    ),
    Quirk(
        "The server refuses stream_options, so tokens may have to be estimated.",
        _without("stream_options"),
        signs=("stream_options",),
    ),
    Quirk(
        "The server refuses --temperature for this model, so it is left out.",
        _without("temperature"),
        signs=(_REFUSED, "temperature"),
        drops_a_setting=True,
    ),
    NEWER_LIMIT,
    Quirk(
        "The server refuses --reasoning-effort for this model, so it is left out.",
        _without("reasoning_effort"),
        # Not where it names a value: a level that the model lacks is the user's to correct.
        signs=(_REFUSED, r"reasoning[_.]?effort", r"(?s)\A(?!.*value)"),
        drops_a_setting=True,
    ),
    Quirk(
        "This server ignores --reasoning-effort, so it is left out. To have the model reason, give Anthropic's "
        "`thinking` field in --extra-body.",
        _without("reasoning_effort"),
        hosts=("api.anthropic.com",),
        drops_a_setting=True,
    ),
    NO_STREAM,
)
"""A refusal is taken for the first that fits. Their changes are made from the last to the first."""

HOSTS_THAT_REPORT_COST = ("openrouter.ai",)

# Finish reasons.
BLOCKED = "content_filter"
FILTERS = (BLOCKED, "refusal", "safety", "prohibited_content", "recitation")
LENGTH_LIMITS = ("length", "max_tokens", "max_output_tokens", "model_length")
SERVER_FAULTS = ("error", "abort", "insufficient_system_resource")

# Errors.
RATE_LIMITS = ("rate_limit_exceeded", "rate_limit_error", "too_many_requests")
OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|maximum context|(prompt|input) is too long|too many (input )?tokens"
    r"|exceeds? the maximum number of tokens|max(imum)?[ _]model[ _]len|maximum prompt length|max_new_tokens. must be",
    re.I,
)
TOO_LARGE = re.compile(r"request too large", re.I)
SHARED_CONTEXT_FULL = re.compile(r"context size has been exceeded", re.I)
FILTERED = re.compile(
    r"invalid_prompt|content_filter|(bio|cyber)_policy|policy_violation"
    r"|content management policy|(input|prompt) was flagged",
    re.I,
)
NO_CREDIT = re.compile(r"insufficient[ _](quota|balance|credit|funds)|credit balance|billing_hard_limit", re.I)
WRONG_KEY = re.compile(
    r"(invalid|incorrect)[ _-](x-)?api[ _-]key|api[ _]key[ _](not valid|invalid)|valid api key", re.I
)
NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such) model|not a valid model|model\b.{0,200}(not exist|not found)", re.I
)
