"""How a request is worded for one server, by the quirks that it has shown."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from kernelagent.agent.llm.endpoint.failures import Failure
from kernelagent.agent.llm.endpoint.quirks import QUIRKS, Body, Quirk
from kernelagent.runs.exchange import EndpointSettings, Message


@dataclass(frozen=True)
class Dialect:
    quirks: frozenset[Quirk] = frozenset()

    @classmethod
    def known_of(cls, settings: EndpointSettings) -> "Dialect":
        host, plain = urlsplit(settings.base_url or "").hostname, cls().body(settings, [])
        return cls(frozenset(quirk for quirk in QUIRKS if host in quirk.hosts and quirk.change(plain) != plain))

    @property
    def notes(self) -> list[str]:
        return [quirk.told for quirk in QUIRKS if quirk in self.quirks and quirk.drops_a_setting]

    def body(self, settings: EndpointSettings, messages: list[Message]) -> Body:
        """Holds only what is needed or was set, since some servers refuse any field that they don't know."""
        body: Body = {"messages": [message.model_dump() for message in messages]}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= settings.model_dump(
            include={"model", "temperature", "max_tokens", "reasoning_effort"}, exclude_none=True
        )
        for quirk in reversed(QUIRKS):
            body = quirk.change(body) if quirk in self.quirks else body
        return body | (settings.extra_body or {})

    def shown_by(self, failure: Failure, settings: EndpointSettings, messages: list[Message]) -> Quirk | None:
        """The quirk that the failure is a sign of, if that would change the request."""
        if failure.is_overflow or failure.status not in (None, 400, 404, 422, 500):
            return None
        for quirk in QUIRKS:
            fits = quirk.signs and all(re.search(sign, failure.message, re.I) for sign in quirk.signs)
            if fits and self.plus(quirk).body(settings, messages) != self.body(settings, messages):
                return quirk
        return None

    def plus(self, quirk: Quirk) -> "Dialect":
        return Dialect(self.quirks | {quirk})
