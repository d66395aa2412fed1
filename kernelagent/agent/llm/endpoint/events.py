"""Turns a response's bytes into JSON events.

The stream reader of `openai` yields nothing at all for a body that is not a stream, and that body is where the server
says what is wrong, or gives the whole reply.
"""

import json
from collections.abc import AsyncIterator
from typing import Any

import httpx2

from kernelagent.agent.llm.endpoint.failures import Failure, from_body

MAX_EVENT_BYTES = 16 << 20


async def read_events(response: httpx2.Response) -> AsyncIterator[dict[str, Any]]:
    """Each server-sent event; or a body of JSON as one event. Servers mislabel both, so the first byte decides."""
    chunks, start = response.aiter_bytes(), b""
    while not start and (chunk := await anext(chunks, None)) is not None:
        start = chunk.lstrip()
    if start.startswith(b"<"):
        raise from_body("<")
    if start.startswith((b"{", b"[")):
        yield _event(await _whole(start, chunks))
        return

    async def stream() -> AsyncIterator[bytes]:
        yield start
        async for chunk in chunks:
            yield chunk
        yield b"\n\n"  # Ends a last event that the server left open.

    labelled = httpx2.Response(
        200, headers={"content-type": "text/event-stream"}, content=stream(), request=response.request
    )
    async for event in httpx2.EventSource(labelled, MAX_EVENT_BYTES):
        if (data := event.data.strip()) == "[DONE]":
            return
        if data:
            yield _event(data)


async def _whole(start: bytes, rest: AsyncIterator[bytes]) -> str:
    body = bytearray(start)
    async for chunk in rest:
        body += chunk
        if len(body) > MAX_EVENT_BYTES:
            raise Failure(f"more than {MAX_EVENT_BYTES >> 20} MiB in one piece")
    return body.decode(errors="replace")


def _event(text: str) -> dict[str, Any]:
    try:
        event = json.loads(text)
    except (ValueError, RecursionError):
        raise Failure(f"broken JSON: {text}") from None
    if not isinstance(event, dict) or event.get("error") or "error" in (event.get("type"), event.get("object")):
        raise from_body(event)
    return event
