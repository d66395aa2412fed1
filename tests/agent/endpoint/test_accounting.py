import pytest
from scripted_server import Response, delta, error, event, reply

from kernelagent.agent.llm.endpoint.accounting import price_known, usage_of
from kernelagent.agent.llm.endpoint.settings import resolve
from kernelagent.agent.llm.endpoint.transcript import Counts, Transcript
from kernelagent.runs.exchange import EndpointSettings, Message, Request


def test_a_hosted_model_is_priced_from_the_table_without_a_request(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    connection = resolve(EndpointSettings(model="gpt-4o-2024-08-06"))
    tried = Transcript(counts=Counts(input=2000, output=1000, cached=1000))
    usage = usage_of(connection, Request(id="a1", number=1, messages=[]), [tried])
    assert usage.cost_usd == pytest.approx((2.5 + 1.25 + 10) / 1000)
    assert price_known(connection)
    assert not price_known(resolve(EndpointSettings(model="no-such-model")))


REQUEST = Request(id="a1", number=1, messages=[Message(role="user", content="word " * 800)])
USAGE = {"prompt_tokens": 1000, "completion_tokens": 1000}


@pytest.mark.parametrize(
    ("asked", "served", "factor"),
    [(None, None, 1), (None, "priority", 2), ("priority", None, 2), ("priority", "default", 1), ("flex", "flex", 0.5)],
)
def test_the_tier_that_served_a_reply_sets_its_price(monkeypatch, asked, served, factor):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    connection = resolve(EndpointSettings(model="gpt-5", extra_body=asked and {"service_tier": asked}))
    tried = Transcript()
    tried.add({"choices": [], "usage": USAGE, "service_tier": served})
    assert usage_of(connection, REQUEST, [tried]).cost_usd == pytest.approx(factor * (1.25 + 10) / 1000)


@pytest.mark.parametrize(
    ("own_key", "fee", "upstream", "cost"),
    [
        (True, 0.05, 1, 1.05),
        (True, 0, 1, 1),
        (None, 0.05, 1, 1.05),
        (False, 1, 1, 1),
        (None, 1, 1, 1),
        (True, 0.05, None, 0.061),
    ],
)
def test_with_ones_own_key_at_a_router_the_providers_bill_counts_too(
    connect, monkeypatch, own_key, fee, upstream, cost
):
    monkeypatch.setenv("KERNELAGENT_PRICES", "1,10")
    usage = USAGE | {"cost": fee, "cost_details": {"upstream_inference_cost": upstream}}
    llm, _ = connect(reply("hi", usage=usage if own_key is None else usage | {"is_byok": own_key}))
    assert llm.complete(REQUEST).usage.cost_usd == pytest.approx(cost)


@pytest.mark.parametrize(
    ("step", "is_billed"),
    [
        (Response([delta(role="assistant")], then="drop"), True),
        (Response([": keep-alive\n\n"]), True),
        (Response([delta(role="assistant"), event({"error": {"message": "lost"}})]), True),
        (error(504, "The gateway gave up"), True),
        (error(503, "overloaded"), False),
        (Response([delta(role="assistant"), event({"error": {"code": 429, "message": "later"}})]), False),
    ],
)
def test_a_try_that_showed_no_text_counts_if_the_model_may_have_worked(connect, step, is_billed):
    llm, _ = connect(step, reply("hi", usage=USAGE))
    usage = llm.complete(REQUEST).usage
    assert (usage.input_tokens, usage.estimated) == (1999 if is_billed else 1000, is_billed)


def test_hidden_reasoning_is_estimated_from_how_long_it_went_on():
    connection = resolve(EndpointSettings(model="m", base_url="http://localhost/v1"))
    broken = Transcript(accepted=True, seconds=300)
    whole = Transcript(counts=Counts(input=1000, output=8000), seconds=100, finish="stop")
    assert usage_of(connection, REQUEST, [broken, whole]).output_tokens == 24_000 + 8000
    assert usage_of(connection, REQUEST, [broken]).output_tokens == 15_000
