"""Decides whether to try a request again, and when."""

import random
from collections.abc import Sequence

from kernelagent.agent.llm.endpoint.failures import Failure, Overdue, Unreachable
from kernelagent.agent.llm.interface import ContextOverflow
from kernelagent.errors import EndpointError

DELAYS = (1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
LONGEST_WAIT_SECONDS = 600


class Retries:
    """The retries that one request has left. If `patient`, a rate limit uses up none of them."""

    def __init__(self, delays: Sequence[float], *, server_seen: bool, patient: bool = False) -> None:
        self._patient, self._limited = patient, 0
        self._delays = delays
        self._server_seen = server_seen
        self._failures: list[Failure] = []

    def wait_after(self, failure: Failure, said: str) -> float:
        """Seconds to wait before the next try. Raises if there is to be none."""
        if self._patient and failure.status == 429:
            self._limited += 1
            return self._delay(min(self._limited, len(self._delays)), failure)
        self._failures.append(failure)
        tries = len(self._failures)
        if failure.retry_after is not None and failure.retry_after > LONGEST_WAIT_SECONDS:
            raise EndpointError(f"{said} It asks for a wait of {failure.retry_after / 60:.0f} minutes. Resume then.")
        if tries > len(self._delays) and failure.is_crowded_out:
            raise ContextOverflow(said)  # It has failed among ever fewer others, so only a shorter one can fit.
        if tries > len(self._delays) or self._is_hopeless(failure):
            raise EndpointError(
                f"{said} Gave up after {tries} tries. Check the server, and --base-url or OPENAI_BASE_URL, "
                "then resume the run."
            )
        return self._delay(tries, failure)

    def _delay(self, tries: int, failure: Failure) -> float:
        # The jitter keeps the requests of one round from coming back together.
        return max(self._delays[tries - 1] * random.uniform(0.75, 1.25), failure.retry_after or 0)

    def _is_hopeless(self, failure: Failure) -> bool:
        alike = sum(type(earlier) is type(failure) for earlier in self._failures)
        if isinstance(failure, Overdue):  # Each of these takes the whole deadline, and is paid for.
            return alike >= 2
        # A server that has never answered is more likely a wrong URL than an outage.
        return isinstance(failure, Unreachable) and not self._server_seen and alike >= 3
