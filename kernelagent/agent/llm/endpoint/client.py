"""The LLM behind an OpenAI-compatible endpoint."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from kernelagent.agent.llm.endpoint import accounting, context
from kernelagent.agent.llm.endpoint.crowding import Crowding
from kernelagent.agent.llm.endpoint.dialect import Dialect
from kernelagent.agent.llm.endpoint.failures import Failure, lasting_error
from kernelagent.agent.llm.endpoint.output_limit import OutputLimit
from kernelagent.agent.llm.endpoint.quirks import BLOCKED
from kernelagent.agent.llm.endpoint.retries import DELAYS, Retries
from kernelagent.agent.llm.endpoint.settings import Connection
from kernelagent.agent.llm.endpoint.transcript import Transcript
from kernelagent.agent.llm.endpoint.transport import Transport
from kernelagent.agent.llm.interface import ContextOverflow, OutOfTime, note_spent
from kernelagent.errors import EndpointError, KernelAgentError
from kernelagent.runs.exchange import Reply, Request

_CLOSED = "The request was stopped because the run is ending."
_NO_ROOM = "The prompt and --max-tokens together exceed the model's context, so the reply gets what room is left."
_LIMIT_FIELDS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}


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
        self._dialect = Dialect.known_of(connection.settings)
        self._output_limit, self._crowding = OutputLimit(), Crowding()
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
            future = asyncio.run_coroutine_threadsafe(self._ask_within(request, seconds), self._loop)
        try:
            return future.result()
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

    async def _ask_within(self, request: Request, seconds: float | None) -> Reply:
        tries: list[Transcript] = []
        try:
            try:
                return await asyncio.wait_for(self._ask(request, tries), seconds)
            except TimeoutError:
                raise OutOfTime from None
        except (OutOfTime, ContextOverflow, KernelAgentError) as error:
            if (usage := accounting.usage_of(self._connection, request, tries)).input_tokens:
                note_spent(error, usage)
            raise

    async def _ask(self, request: Request, tries: list[Transcript]) -> Reply:
        settings = self._connection.settings
        retries = Retries(self._delays, server_seen=self._server_seen, patient=self._patient)
        room = context.room_left(request, settings.context)
        is_ours = settings.max_tokens is None and not _LIMIT_FIELDS & set(settings.extra_body or {})
        limit = wanted = self._output_limit.within(room) if is_ours else settings.max_tokens
        for note in self._dialect.notes:
            self._tell_once(note)
        while True:
            dialect, asked = self._dialect, settings.model_copy(update={"max_tokens": limit})
            try:
                await self._try(request, dialect.body(asked, request.messages), tries)
                break
            except Failure as failure:
                if failure.is_blocked:
                    tries[-1].finish = BLOCKED
                    return self._reply(request, tries, [f"A request was blocked. {self._describe(failure)}"])
                if quirk := dialect.shown_by(failure, asked, request.messages):
                    self._dialect = self._dialect.plus(quirk)
                    self._tell_once(quirk.told)
                elif limit and is_ours and (failure.is_too_large or failure.status in (400, 402, 422)):
                    limit = self._output_limit.lowered(limit, failure)
                elif limit and failure.is_overflow:
                    limit = None  # vLLM counts the limit against the context. With none it uses the room left.
                else:
                    await self._wait_or_raise(failure, retries)
        self._server_seen = True
        reply = self._reply(request, tries, dialect.notes + [_NO_ROOM] * (limit != wanted and not is_ours))
        if is_ours and limit != wanted:
            self._output_limit.settle_on(limit)
        if is_ours and tries[-1].reached_limit:
            written = accounting.tokens_written(tries[-1])
            reply.limit_raised = self._output_limit.raise_after_cut_off(limit, written, room)
        if reply.limit_raised:
            self._tell_once("A reply was cut off, so the limit for a reply is raised. --max-tokens sets a fixed one.")
        return reply

    async def _try(self, request: Request, body: dict[str, Any], tries: list[Transcript]) -> None:
        async with self._crowding.place():
            tries.append(tried := Transcript())
            await self._transport.send(body, tried, lambda: self._on_text(request.id, tried.characters))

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
        return Reply(
            text=storable(last.text.getvalue()),
            reasoning=storable(last.reasoning.getvalue()),
            cut_off=last.cut_off,
            blocked=last.blocked,
            usage=accounting.usage_of(self._connection, request, tries),
            model=storable(last.model) if last.model else self._connection.settings.model,
            notes=notes,
        )

    def _tell_once(self, sentence: str) -> None:
        if sentence not in self._told:
            self._told.add(sentence)
            self._on_retry(sentence)
