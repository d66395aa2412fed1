"""The limit for a reply where the user sets none: the server's own, until that cuts one off."""

import re

from kernelagent.agent.llm.endpoint.failures import Failure

FIRST_RAISE = 32_768
HIGHEST = 131_072
_GROWTH = 4


class OutputLimit:
    def __init__(self) -> None:
        self._tokens: int | None = None
        self._default = 0
        """How far the server lets a reply go when it is sent no limit."""
        self._highest = HIGHEST

    def within(self, room: int | None) -> int | None:
        """The limit to send. `room` is what the request leaves of a known context."""
        return self._above_default(min(self._tokens or 0, HIGHEST if room is None else room))

    def lowered(self, refused: int, failure: Failure) -> int | None:
        """Most servers name the highest that they take."""
        named = [int(number) for number in re.findall(r"\b[0-9]{3,7}\b", failure.message)]
        return self._above_default(max((n for n in named if self._default < n < refused), default=refused // 2))

    def settle_on(self, accepted: int | None) -> None:
        """The server took this after it had refused more."""
        self._tokens, self._highest = accepted, accepted or 0

    def raise_after_cut_off(self, sent: int | None, written: int, room: int | None) -> bool:
        """Would the same request get clearly more room now?"""
        if sent is None:
            self._default = max(self._default, written)
        elif written < 0.9 * sent:  # The context ended it, or a cap that the server applies without a word.
            return False
        reached = sent or written
        self._tokens = max(self._tokens or 0, min(max(_GROWTH * reached, FIRST_RAISE), self._highest))
        return (self.within(room) or 0) > 1.25 * reached

    def _above_default(self, tokens: int) -> int | None:
        return tokens if tokens > self._default else None
