"""Works out which endpoint to use: from the flags, then the environment, then `.env`."""

import ipaddress
import json
import math
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import BaseModel, SecretStr

from kernelagent.agent.llm.endpoint.variables import KEY, URL, Source, Variables
from kernelagent.errors import UsageError
from kernelagent.runs.exchange import EndpointSettings, public_url

HOSTED_URL = "https://api.openai.com/v1"
DEADLINE_SECONDS = 1800.0
_OWN_FIELDS = ("model", "messages", "input", "stream", "n")
_NO_MODEL = (
    "No model is configured. Pass --model NAME or set KERNELAGENT_MODEL, and set OPENAI_API_KEY; for a server other "
    "than OpenAI's, also pass --base-url URL or set OPENAI_BASE_URL. The variables may stand in ./.env. "
    "With no model at hand, use --offline or --replies PATH, or try `kernelagent demo`."
)


class Prices(BaseModel):
    """US dollars per million tokens."""

    input: float
    output: float


class Connection(BaseModel):
    """All that is needed to reach a model. Only `settings` may be stored or shown."""

    settings: EndpointSettings
    """Its `model` and `base_url` are always set, unless it is offline."""
    url: SecretStr
    """The base URL as the user gave it, with any credentials and query."""
    key: SecretStr | None = None
    withheld: str | None = None
    """Why a key that is set is not sent, and what to do about it."""
    only_in_file: bool = False
    """Nothing but `./.env` names the URL, so no header from the environment may go there."""
    prices: Prices | None = None
    deadline: float = DEADLINE_SECONDS
    """Seconds for one try at a request."""

    def scrub(self, text: str, shortest: int = 4) -> str:
        """The text without the secrets. Shorter ones are placeholders, whose removal would only garble it."""
        parts = urlsplit(self.url.get_secret_value())
        login = parts.password or parts.username or ""
        secrets = {login, unquote(login), *(value for _, value in parse_qsl(parts.query))}
        if self.key:
            secrets.add(self.key.get_secret_value())
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= shortest:
                text = text.replace(secret, "***")
        return text

    def storable(self, text: str) -> str:
        """Joins surrogate pairs that came in separate events, and replaces the halves that UTF-8 can't hold."""
        return self.scrub(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), shortest=20)


def resolve(flags: EndpointSettings, stored: EndpointSettings | None = None) -> Connection:
    """The connection to use. A resumed run's `stored` settings fill what the flags leave unset."""
    variables = Variables()
    url = _checked_url(flags.base_url or variables.get(URL) or HOSTED_URL)
    holder = _key_holder(variables, url, flagged=bool(flags.base_url))
    if stored and stored.base_url and not flags.base_url:
        url = _url_to_resume(public_url(_checked_url(stored.base_url)), url, has_key=holder is not None)
    settings = _merged(flags, stored, variables)
    if not settings.model:
        raise UsageError(_NO_MODEL)
    withheld = None if holder else _withheld(variables)
    if holder is None and public_url(url) == HOSTED_URL:
        raise UsageError(
            withheld
            or f"{settings.model} would be asked at {HOSTED_URL}, which needs a key. Set OPENAI_API_KEY, in the "
            "environment or in ./.env. For another server, pass --base-url URL or set OPENAI_BASE_URL; a local one "
            "needs no key. To write the requests to files instead, pass --offline."
        )
    settings = settings.model_copy(update={"base_url": public_url(url), "offline": False})
    only_in_file = not flags.base_url and not _is_for(variables.environment, url)
    connection = _connection(settings, url, _key(holder), variables)
    return connection.model_copy(update={"withheld": withheld, "only_in_file": only_in_file})


def resolve_offline(flags: EndpointSettings, stored: EndpointSettings | None = None) -> Connection:
    """Nothing is sent, so neither a model nor a key is needed, and the URL only tells whose prices apply."""
    variables = Variables()
    settings = _merged(flags, stored, variables)
    url = _checked_url(settings.base_url or variables.get(URL) or HOSTED_URL)
    changes = {"base_url": settings.base_url and public_url(url), "offline": True}
    holder = _key_holder(variables, url, flagged=True)  # Its key is only kept out of what is stored.
    key = SecretStr(holder.values[KEY]) if holder else None
    return _connection(settings.model_copy(update=changes), url, key, variables)


def _merged(flags: EndpointSettings, stored: EndpointSettings | None, variables: Variables) -> EndpointSettings:
    given = {name: value for source in (stored or flags, flags) for name, value in source if value is not None}
    return EndpointSettings.model_validate(given | {"model": given.get("model") or variables.get("KERNELAGENT_MODEL")})


def _connection(settings: EndpointSettings, url: str, key: SecretStr | None, variables: Variables) -> Connection:
    connection = Connection(
        settings=settings,
        url=SecretStr(url),
        key=key,
        prices=_prices(variables),
        deadline=_deadline(variables),
    )
    _check(connection)
    return connection


def _key_holder(variables: Variables, url: str, *, flagged: bool) -> Source | None:
    """A key goes only to the URL of its own source, or to one from a flag."""
    holders = [source for source in variables.sources if KEY in source.values]
    return next((source for source in holders if _is_for(source, url)), holders[0] if holders and flagged else None)


def _is_for(source: Source, url: str) -> bool:
    return source.values.get(URL, HOSTED_URL).rstrip("/") == url.rstrip("/")


def _withheld(variables: Variables) -> str | None:
    for holder, other in (variables.sources, variables.sources[::-1]):
        if KEY in holder.values:
            return (
                f"{KEY} in {holder.name} is not sent to the {URL} in {other.name}. "
                "If the key is meant for that server, set both in one place, or pass --base-url."
            )
    return None


def _key(holder: Source | None) -> SecretStr | None:
    key = holder.get(KEY) if holder else None
    if key and not (key.isascii() and key.isprintable()):
        raise UsageError("OPENAI_API_KEY holds a line break or a character that no key has. Paste it again.")
    return SecretStr(key) if key else None


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        # The URL is not repeated: if it can't be parsed, its credentials can't be told from the rest.
        raise UsageError("The base URL (--base-url, OPENAI_BASE_URL) must look like http://localhost:8000/v1.")
    return url


def _url_to_resume(stored: str, own: str, *, has_key: bool) -> str:
    """Runs get passed around, so a run's word alone must not decide where a key or a request goes."""
    if stored == public_url(own):
        return own
    if not has_key and _is_loopback(stored):
        return stored
    raise UsageError(
        f"This run used {stored}, but your own endpoint is {public_url(own)}. "
        "Pass --base-url with the one to go on with; your key, if you have set one, will be sent there."
    )


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _prices(variables: Variables) -> Prices | None:
    if not (prices := variables.get("KERNELAGENT_PRICES")):
        return None
    numbers = [_number(part) for part in prices.split(",")]
    if len(numbers) != 2 or not all(0 <= number < math.inf for number in numbers):
        raise UsageError("KERNELAGENT_PRICES must be dollars per million input and output tokens, such as 0.5,2.")
    return Prices(input=numbers[0], output=numbers[1])


def _deadline(variables: Variables) -> float:
    seconds = _number(variables.get("KERNELAGENT_REPLY_SECONDS") or str(DEADLINE_SECONDS))
    if not 0 < seconds < math.inf:
        raise UsageError("KERNELAGENT_REPLY_SECONDS must be a positive number of seconds.")
    return seconds


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _check(connection: Connection) -> None:
    settings = connection.settings
    if settings.temperature is not None and not 0 <= settings.temperature < math.inf:
        raise UsageError("--temperature must be 0 or more.")
    for flag, tokens in (("--max-tokens", settings.max_tokens), ("--context", settings.context)):
        if tokens is not None and tokens < 1:
            raise UsageError(f"{flag} must be 1 or more.")
    if taken := [name for name in _OWN_FIELDS if name in (settings.extra_body or {})]:
        raise UsageError(f"--extra-body cannot set {taken[0]!r}, which kernelagent decides. Take it out.")
    try:
        extra = json.dumps(settings.extra_body, allow_nan=False, ensure_ascii=False).encode().decode()
    except ValueError:
        raise UsageError("--extra-body holds NaN, Infinity or half a surrogate pair, which cannot be sent.") from None
    if connection.scrub(extra, shortest=16) != extra:
        raise UsageError("--extra-body holds your key, and it is stored with the run. Take the key out.")
