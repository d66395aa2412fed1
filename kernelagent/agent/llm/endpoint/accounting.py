"""Counts tokens and money."""

from urllib.parse import urlsplit

import genai_prices

from kernelagent.agent.llm.endpoint.output_limit import HIGHEST
from kernelagent.agent.llm.endpoint.quirks import HOSTS_THAT_REPORT_COST
from kernelagent.agent.llm.endpoint.settings import Connection
from kernelagent.agent.llm.endpoint.transcript import Counts, Transcript
from kernelagent.runs.exchange import Request, Usage, public_url

# On the low side for code, so that a request which would fit is never held back.
_CHARACTERS_PER_TOKEN = 4
_BATCH_SHARE_OF_PRICE = 0.5
_USUAL_TOKENS_PER_SECOND = 50
_SECONDS_FOR_A_RATE = 10


def estimate_input(request: Request) -> int:
    """Runs of white space count as one character, since tokenizers fold indentation."""
    return sum(len(" ".join(message.content.split())) for message in request.messages) // _CHARACTERS_PER_TOKEN


def price_known(connection: Connection) -> bool:
    host = urlsplit(connection.settings.base_url or "").hostname
    return host in HOSTS_THAT_REPORT_COST or _cost(connection, Counts(input=1, output=1)) is not None


def usage_of(connection: Connection, request: Request, tries: list[Transcript]) -> Usage:
    """The sum over the tries that are billed: one that broke off is too."""
    paid = [tried for tried in tries if tried.accepted or tried.characters or tried.counts]
    counts = [tried.counts or _estimate(connection, request, tried, _tokens_per_second(tries)) for tried in paid]
    tier = next((tried.service_tier for tried in reversed(tries) if tried.service_tier), None)
    costs = [_cost(connection, count, tried.service_tier or tier) for count, tried in zip(counts, paid, strict=True)]
    known = [cost for cost in costs if cost is not None]
    return Usage(
        input_tokens=sum(count.input for count in counts),
        output_tokens=sum(count.output for count in counts),
        cost_usd=sum(known) if known or (not paid and price_known(connection)) else None,
        estimated=any(tried.counts is None for tried in paid),
    )


def tokens_written(tried: Transcript) -> int:
    return tried.counts.output if tried.counts else -(-tried.characters // _CHARACTERS_PER_TOKEN)


def _estimate(connection: Connection, request: Request, tried: Transcript, rate: float) -> Counts:
    """Hidden reasoning shows in no text, so a try that broke off is taken to have written all the while."""
    unseen = 0 if tried.finish else min(int(rate * tried.seconds), connection.settings.max_tokens or HIGHEST)
    return Counts(estimate_input(request), max(tokens_written(tried), unseen))


def _tokens_per_second(tries: list[Transcript]) -> float:
    timed = (each.counts.output / each.seconds for each in tries if each.counts and each.seconds >= _SECONDS_FOR_A_RATE)
    return max(timed, default=_USUAL_TOKENS_PER_SECOND)


def _cost(connection: Connection, counts: Counts, tier: str | None = None) -> float | None:
    cost = _listed_cost(connection, counts, tier) if counts.cost_usd is None else counts.cost_usd
    return (counts.fee_usd or None) if cost is None else cost + counts.fee_usd


def _listed_cost(connection: Connection, counts: Counts, tier: str | None) -> float | None:
    settings = connection.settings
    if prices := connection.prices:
        share = _BATCH_SHARE_OF_PRICE if settings.offline else 1
        return share * (counts.input * prices.input + counts.output * prices.output) / 1e6
    usage = genai_prices.Usage(input_tokens=counts.input, output_tokens=counts.output, cache_read_tokens=counts.cached)
    # The tier that served it goes first: an account may have a default, and a busy server falls back to a lower one.
    tier = tier or str((settings.extra_body or {}).get("service_tier", "default"))
    try:
        price = genai_prices.calc_price(
            usage,
            settings.model or "",
            # Without the URL, a local model would be billed as the hosted one of the same name.
            provider_api_url=public_url(connection.url.get_secret_value()),
            price_context={"processing": "batch"} if settings.offline else {"service_tier": tier},
        )
    except LookupError:
        return None
    return float(price.total_price)
