"""Turns a response's bytes into JSON events.

The stream reader of `openai` yields nothing at all for a body that is not a stream, and that body is where the server
says what is wrong, or gives the whole reply.
"""

import json
from collections.abc import AsyncIterator
from typing import Any

from kernelagent.agent.llm.endpoint.failures import Failure, from_body

MAX_EVENT_BYTES = 16 << 20


async def read_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    """Each server-sent event; or, if the body holds none, the body as one event."""
    other = bytearray()
    streamed = False
    async for line in _lines(chunks):
        if line.startswith(b"data:"):
            streamed = True
            data = line[5:].strip()
            if data == b"[DONE]":
                return
            if data:
                yield _event(data)
        elif not line.startswith((b":", b"event:", b"id:", b"retry:")):
            other += line.strip()
            _check_size(other)
    if other.startswith(b"<") and not streamed:
        raise from_body("<")
    if other:
        yield _event(bytes(other))


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    pending = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(pending) + end
            pending.clear()
        pending += rest
        _check_size(pending)
    yield bytes(pending)


def _check_size(data: bytearray) -> None:
    if len(data) > MAX_EVENT_BYTES:
        raise Failure(f"more than {MAX_EVENT_BYTES >> 20} MiB in one piece")


def _event(data: bytes) -> dict[str, Any]:
    text = data.decode(errors="replace")
    try:
        event = json.loads(text)
    except (ValueError, RecursionError):
        raise Failure(f"broken JSON: {text}") from None
    if not isinstance(event, dict) or event.get("error") or "error" in (event.get("type"), event.get("object")):
        raise from_body(event)
    return event
