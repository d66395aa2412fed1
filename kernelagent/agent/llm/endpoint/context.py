"""Notices requests that don't fit the model's context where the server would not say so."""

from kernelagent.agent.llm.endpoint.accounting import estimate_input
from kernelagent.agent.llm.endpoint.transcript import Counts
from kernelagent.agent.llm.interface import ContextOverflow
from kernelagent.runs.exchange import Request

_REMEDY = "Raise the server's context (for Ollama, OLLAMA_CONTEXT_LENGTH), and give its size with --context."
_USUAL_CONTEXTS = [1 << power for power in range(11, 19)]


def check_fits(request: Request, context: int | None) -> None:
    if context is not None and (tokens := estimate_input(request)) >= context:
        raise ContextOverflow(f"The request has about {tokens} tokens, and --context is {context}.")


def truncation_notes(request: Request, counts: Counts | None) -> list[str]:
    """Ollama drops what does not fit, and only its count of the prompt's tokens gives that away.

    A low count that fills a usual context is taken as proof. Any other low count costs no reply, because some servers
    leave cached tokens out of it.
    """
    if counts is None:
        return []
    sent = estimate_input(request)
    if sent > 1.1 * counts.input and any(abs(counts.input - size) <= 8 for size in _USUAL_CONTEXTS):
        raise ContextOverflow(f"The server read only {counts.input} of about {sent} tokens. {_REMEDY}")
    if sent > _USUAL_CONTEXTS[0] and 0 < 1.5 * counts.input < sent:
        return [f"The server counted far fewer tokens than were sent, so it may have dropped some. {_REMEDY}"]
    return []


def room_left(request: Request, context: int | None) -> int | None:
    return None if context is None else context - estimate_input(request)
