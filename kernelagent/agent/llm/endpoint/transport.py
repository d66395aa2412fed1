"""One try at a request."""

import asyncio
import os
import re
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

from kernelagent.agent.llm.endpoint.events import read_events
from kernelagent.agent.llm.endpoint.failures import Failure, Overdue, Stated, Unreachable, from_body
from kernelagent.agent.llm.endpoint.settings import Connection
from kernelagent.agent.llm.endpoint.transcript import Transcript

_CONNECT_SECONDS = 20
_GATEWAY_TIMEOUTS = (504, 524)
"""The model behind the gateway may well have gone on working."""


class Transport:
    def __init__(self, connection: Connection) -> None:
        url = urlsplit(connection.url.get_secret_value())
        self._deadline = connection.deadline
        self._headers = _headers(connection)
        self._client = openai.AsyncOpenAI(
            # The client does not start without a key. The placeholder is never sent.
            api_key=connection.key.get_secret_value() if connection.key else "none",
            base_url=url._replace(query="", fragment="").geturl(),
            default_query=dict(parse_qsl(url.query)),
            # Its own retries miss broken streams and repeat what can't succeed; keep-alives reset its own timeout.
            max_retries=0,
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
        )
        # Azure serves the Responses API beside its deployments, not under each.
        self._responses = self._client.copy(
            base_url=re.sub(r"(?<=/openai/)deployments/[^/]+/$", "", str(self._client.base_url))
        ).responses

    async def send(self, body: dict[str, Any], into: Transcript, on_event: Callable[[], None]) -> None:
        """Fills the transcript with a whole reply, or raises `Failure`."""
        began, into.accepted = time.monotonic(), True
        try:
            await self._send(body, into, on_event)
        except Failure as failure:
            # Only the token counts follow the finish reason, and they are not worth a second reply.
            if into.finish is None:
                into.accepted = _may_be_billed(failure, is_streaming=into.events > 0)
                raise
        finally:
            into.seconds = time.monotonic() - began
        if into.finish is None and not into.too_long:
            raise Failure("the response ended before the reply did")

    async def _send(self, body: dict[str, Any], into: Transcript, on_event: Callable[[], None]) -> None:
        try:
            async with asyncio.timeout(self._deadline), self._open(body) as response:
                async for event in read_events(response.http_response):
                    into.add(event)
                    into.events += 1
                    on_event()
                    if into.too_long:
                        break
        except openai.APIStatusError as error:
            raise from_body(error.body, error.status_code, error.response.headers.get("retry-after")) from None
        except (openai.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ if isinstance(error, openai.APIConnectionError) else error
            if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise Unreachable(f"no connection ({cause or 'timed out'})") from None
            raise Failure(f"the connection broke ({str(cause) or type(cause).__name__})") from None
        except TimeoutError:
            raise Overdue(f"no whole reply in {self._deadline:g} s (KERNELAGENT_REPLY_SECONDS)") from None

    def _open(self, body: dict[str, Any]) -> Any:
        """The raw response. The body goes as `extra_body`, so that exactly its fields are sent."""
        api: Any = self._responses if "input" in body else self._client.chat.completions
        required = {name: body[name] for name in ("model", "messages", "input", "stream") if name in body}
        return api.with_streaming_response.create(**required, extra_body=body, extra_headers=self._headers)

    async def close(self) -> None:
        await self._client.close()


def _may_be_billed(failure: Failure, *, is_streaming: bool) -> bool:
    """Unless the server turned the request away, the model may have been reasoning unseen."""
    if not isinstance(failure, Stated):
        return not isinstance(failure, Unreachable)
    return failure.status in _GATEWAY_TIMEOUTS or (is_streaming and (failure.status or 500) >= 500)


def _headers(connection: Connection) -> dict[str, str | openai.Omit]:
    """`openai` fills headers from the environment by itself, and a gateway's key may be among them."""
    if not connection.only_in_file:
        return {} if connection.key else {"Authorization": openai.omit}
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
    names = [name.title() for name in ("OpenAI-Organization", "OpenAI-Project", *custom) if name]
    own = f"Bearer {connection.key.get_secret_value()}" if connection.key else openai.omit
    return {**dict.fromkeys(names, openai.omit), "Authorization": own}
