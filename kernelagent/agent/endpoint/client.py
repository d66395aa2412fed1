"""The LLM behind an OpenAI-compatible endpoint."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Self

from kernelagent.agent.endpoint import accounting, context
from kernelagent.agent.endpoint.dialect import Dialect, describe_change
from kernelagent.agent.endpoint.failures import Failure, lasting_error
from kernelagent.agent.endpoint.retries import DELAYS, Retries
from kernelagent.agent.endpoint.settings import Connection
from kernelagent.agent.endpoint.transcript import Transcript
from kernelagent.agent.endpoint.transport import Transport
from kernelagent.agent.llm import ContextOverflow, OutOfTime
from kernelagent.errors import EndpointError
from kernelagent.runs.exchange import Reply, Request

_CLOSED = "The request was stopped because the run is ending."
_NO_ROOM = "The prompt and --max-tokens together exceed the model's context, so the reply gets what room is left."


class Endpoint:
    """Requests run on an event loop in a thread of its own, because a blocked read can't be aborted and a task can.

    `on_text` is given a request's id and the characters received so far. `on_retry` is given a sentence for the user
    whenever a request is sent again or the server seems to have shortened it. Both are called from that thread.
    A `patient` one waits out a rate limit however long it lasts.
    """

    limit = None

    def __init__(
        self,
        connection: Connection,
        on_text: Callable[[str, int], None] | None = None,
        on_retry: Callable[[str], None] | None = None,
        *,
        delays: Sequence[float] = DELAYS,
        patient: bool = False,
    ) -> None:
        self._connection = connection
        self._on_text = on_text or (lambda _id, _characters: None)
        self._on_retry = on_retry or (lambda _sentence: None)
        self._delays, self._patient = delays, patient
        self._dialect = Dialect()
        self._server_seen = False
        self._told: set[str] = set()
        self._transport = Transport(connection)
        self._lock = threading.Lock()
        self._closed = False
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="endpoint", daemon=True)
        self._thread.start()

    def complete(self, request: Request, seconds: float | None = None) -> Reply:
        context.check_fits(request, self._connection.settings.context)
        with self._lock:
            if self._closed:
                raise EndpointError(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(self._ask(request), seconds), self._loop)
        try:
            return future.result()
        except TimeoutError:
            raise OutOfTime from None
        except concurrent.futures.CancelledError:
            raise EndpointError(_CLOSED) from None
        finally:
            future.cancel()

    def close(self) -> None:
        """Aborts the requests under way, which raise `EndpointError`."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(timeout=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        await self._closing.wait()
        requests = asyncio.all_tasks() - {asyncio.current_task()}
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        await self._transport.close()

    async def _ask(self, request: Request) -> Reply:
        settings = self._connection.settings
        retries = Retries(self._delays, server_seen=self._server_seen, patient=self._patient)
        tries: list[Transcript] = []
        while True:
            dialect = self._dialect
            body = dialect.body(settings, request.messages)
            tries.append(Transcript())
            try:
                await self._transport.send(body, tries[-1], lambda: self._on_text(request.id, tries[-1].characters))
            except Failure as failure:
                if failure.is_overflow and settings.max_tokens is not None:
                    # vLLM counts the limit against the context. With none it uses the room left, which is less.
                    settings = settings.model_copy(update={"max_tokens": None})
                elif objection := dialect.objection(failure, body):
                    self._dialect = self._dialect.without(objection)
                    self._tell_once(describe_change(objection))
                else:
                    await self._wait_or_raise(failure, retries)
            else:
                self._server_seen = True
                return self._reply(request, tries, dialect.notes + [_NO_ROOM] * (settings != self._connection.settings))

    async def _wait_or_raise(self, failure: Failure, retries: Retries) -> None:
        said = self._describe(failure)
        if failure.is_too_large:
            raise ContextOverflow(said) from None
        if error := lasting_error(failure, said, self._connection):
            raise error from None
        wait = retries.wait_after(failure, said)
        self._on_retry(f"{said} Trying again in {wait:.0f} s.")
        await asyncio.sleep(wait)

    def _describe(self, failure: Failure) -> str:
        """Scrubbed before it is shortened, or half a key could be left."""
        words = " ".join(self._connection.scrub(failure.message).split())[:500]
        words = "".join(filter(str.isprintable, words)).rstrip(".")
        status = f" answered {failure.status}" if failure.status else ""
        return f"{self._connection.settings.base_url}{status}: {words}."

    def _reply(self, request: Request, tries: list[Transcript], notes: list[str]) -> Reply:
        last, storable = tries[-1], self._connection.storable
        notes = notes + context.truncation_notes(request, last.counts)
        for note in notes:
            self._tell_once(note)
        paid = [tried for tried in tries if tried.characters or tried.counts or tried is last]
        return Reply(
            text=storable(last.text.getvalue()),
            reasoning=storable(last.reasoning.getvalue()),
            cut_off=last.cut_off,
            usage=accounting.usage_of(self._connection, request, paid),
            model=storable(last.model) if last.model else self._connection.settings.model,
            notes=notes,
        )

    def _tell_once(self, sentence: str) -> None:
        if sentence not in self._told:
            self._told.add(sentence)
            self._on_retry(sentence)
