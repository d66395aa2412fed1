import pytest

from kernelagent.agent.endpoint.accounting import price_known, usage_of
from kernelagent.agent.endpoint.settings import resolve
from kernelagent.agent.endpoint.transcript import Counts, Transcript
from kernelagent.runs.exchange import EndpointSettings, Request


def test_a_hosted_model_is_priced_from_the_table_without_a_request(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    connection = resolve(EndpointSettings(model="gpt-4o-2024-08-06"))
    tried = Transcript(counts=Counts(input=2000, output=1000, cached=1000))
    usage = usage_of(connection, Request(id="a1", number=1, messages=[]), [tried])
    assert usage.cost_usd == pytest.approx((2.5 + 1.25 + 10) / 1000)
    assert price_known(connection)
    assert not price_known(resolve(EndpointSettings(model="no-such-model")))
