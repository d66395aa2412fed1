"""The ways of particular services. The errors are worded as those services word them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripted_server import Response, ScriptedServer, delta, error, event, limited, reply, whole

from kernelagent.agent.llm.endpoint.client import Endpoint
from kernelagent.agent.llm.endpoint.failures import from_body
from kernelagent.agent.llm.endpoint.settings import resolve
from kernelagent.agent.llm.interface import ContextOverflow
from kernelagent.errors import EndpointError
from kernelagent.runs.exchange import EndpointSettings, Message, Request

REQUEST = Request(id="a1", number=1, messages=[Message(role="user", content="question")])
RESPONSES_ONLY = error(404, "This model is only supported in v1/responses.")
RESPONSE = Response(
    [event({"type": "response.output_text.delta", "delta": "hi"}), event({"type": "response.completed"})]
)


def failed(code, message):
    return Response([event({"type": "response.failed", "response": {"error": {"code": code, "message": message}}})])


def limits(server):
    return [request.body.get("max_tokens") for request in server.requests]


def until_no_more_room(llm):
    while (answer := llm.complete(REQUEST)).limit_raised:
        pass
    return answer


@pytest.mark.parametrize(
    ("model", "sent", "is_whole"),
    [
        ({"needs": 20_000}, [None, 32768], True),
        ({"needs": 50_000}, [None, 32768, 131072], True),
        ({"needs": 10**6}, [None, 32768, 131072], False),
        (
            {"needs": 8000, "most": 8192, "refusal": error(400, "The valid range of max_tokens is [1, 8192]")},
            [None, 32768, 8192],
            True,
        ),
        ({"needs": 9000, "most": 8192, "refusal": error(422, "Too high")}, [None, 32768, 16384, 8192], False),
        (
            {"needs": 9000, "most": 9500, "refusal": error(402, "You asked for 32768 tokens, and can afford 9500")},
            [None, 32768, 9500],
            True,
        ),
        (
            {"needs": 9000, "most": 4096, "refusal": error(400, "This model's maximum context length is 6000")},
            [None, 32768, 6000, None],
            False,
        ),
        ({"needs": 9000, "most": 8192}, [None, 32768], False),
    ],
)
def test_a_low_default_is_raised_as_far_as_the_server_allows_and_that_is_remembered(connect, model, sent, is_whole):
    llm, server = connect(limited("hi", default=4096, **model))
    assert until_no_more_room(llm).cut_off != is_whole
    assert limits(server) == sent
    until_no_more_room(llm)
    assert limits(server) == [*sent, sent[-1]]


@pytest.mark.parametrize(
    "settings", [{"max_tokens": 4096}, {"extra_body": {"max_completion_tokens": 4096}}, {"context": 4200}]
)
def test_the_users_limit_and_a_full_context_are_not_raised(connect, settings):
    llm, server = connect(limited("hi", needs=9000, default=4096), **settings)
    assert until_no_more_room(llm).cut_off
    assert len(server.requests) == 1


def test_a_prompt_that_is_too_long_does_not_lower_the_limit_for_others(connect):
    overflow = error(400, "Too long.", "context_length_exceeded")
    model = limited("hi", needs=9000, default=4096)
    llm, server = connect(lambda request: overflow if request.body["messages"][0]["content"] == "long" else model)
    until_no_more_room(llm)
    with pytest.raises(ContextOverflow):
        llm.complete(Request(id="a2", number=2, messages=[Message(role="user", content="long")]))
    assert (llm.complete(REQUEST).text, limits(server)[-1]) == ("hi", 32768)


@pytest.mark.parametrize(
    "steps",
    [
        [error(400, "Invalid prompt: your prompt was flagged. Please try a different prompt.", "invalid_prompt")],
        [error(400, "The response was filtered due to the content management policy.", "content_filter")],
        [RESPONSES_ONLY, failed("invalid_prompt", "Flagged.")],
        [reply("Here is", finish="content_filter")],
    ],
)
def test_a_blocked_request_is_not_sent_again_and_stops_nothing(connect, steps):
    llm, server = connect(*steps)
    answer = llm.complete(REQUEST)
    assert (answer.blocked, answer.limit_raised, len(server.requests)) == (True, False, len(steps))
    assert bool(answer.usage.input_tokens) == bool(answer.text)


SHARED_CONTEXT_FULL = {"error": {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}}


def test_requests_that_fill_a_shared_context_are_sent_again_as_they_were_and_one_at_a_time(connect):
    together, alone = threading.Barrier(3, timeout=60), threading.Lock()

    def crowded(_):
        together.wait()
        return Response([delta(content="par"), event(SHARED_CONTEXT_FULL)])

    def room_for_one(_):
        if not alone.acquire(blocking=False):
            return error(400, "A second one came.")
        server.stopping.wait(0.1)
        alone.release()
        return "hi"

    llm, server = connect(crowded, crowded, crowded, room_for_one, max_tokens=99)
    with ThreadPoolExecutor(3) as pool:
        assert [answer.text for answer in pool.map(llm.complete, [REQUEST] * 3)] == ["hi"] * 3
    assert [request.body for request in server.requests] == [server.requests[0].body] * 6


def test_a_request_that_fills_the_shared_context_at_every_try_is_too_long(connect):
    llm, server = connect(whole(SHARED_CONTEXT_FULL, 500))
    with pytest.raises(ContextOverflow):
        llm.complete(REQUEST)
    assert len(server.requests) == 3


def quota(delay):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]
    return [{"error": {"code": 429, "message": "Quota exceeded.", "status": "RESOURCE_EXHAUSTED", "details": details}}]


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        (quota("41s"), 41),
        (quota("0.5s"), 0.5),
        (quota({}), None),
        ({"code": "rate_limit_exceeded", "message": "Limit 30000, Used 29000. Please try again in 11.054s."}, 11.054),
        ({"code": "rate_limit_exceeded", "message": "Please try again in 20ms. Visit the docs."}, 0.02),
        ({"code": "rate_limit_exceeded", "message": "Please try again in 1m30s."}, 90),
        ({"type": "error", "error": {"type": "too_many_requests", "message": "Please retry after 6 seconds."}}, 6),
        ({"code": "rate_limit_exceeded", "message": "Try again in 2 months."}, None),
    ],
)
def test_a_wait_that_only_the_body_names(body, seconds):
    failure = from_body(body)
    assert (failure.status, failure.retry_after) == (429, seconds and pytest.approx(seconds))


def test_a_retry_delay_is_waited_for_unless_it_is_too_long(connect):
    llm, server = connect(whole(quota("0.6s"), 429), whole(quota("7200s"), 429))
    with pytest.raises(EndpointError, match="120 minutes"):
        llm.complete(REQUEST)
    assert "again in 1 s" in server.told[0]


def test_a_batch_waits_out_a_rate_limit_inside_a_responses_stream():
    with ScriptedServer(RESPONSES_ONLY, *[failed("rate_limit_exceeded", "Slow down.")] * 4, RESPONSE) as server:
        connection = resolve(EndpointSettings(model="m", base_url=server.url))
        with Endpoint(connection, delays=[0], patient=True) as llm:
            assert llm.complete(REQUEST).text == "hi"


@pytest.mark.parametrize(
    ("base", "path", "words"),
    [
        ("/openai/v1", "/openai/v1/responses", "The requested operation is unsupported."),
        (
            "/openai/deployments/m?api-version=1",
            "/openai/responses?api-version=1",
            "The chatCompletion operation does not work with the specified model, m. Please choose different model.",
        ),
        (
            "/v1",
            "/v1/responses",
            "This is not a chat model and thus not supported in the v1/chat/completions endpoint.",
        ),
    ],
)
def test_models_that_azure_and_openai_serve_only_on_the_responses_api(connect, base, path, words):
    llm, server = connect(error(400, words), RESPONSE, url=lambda url: url.replace("/v1", base))
    assert llm.complete(REQUEST).text == "hi"
    assert server.requests[-1].path == path


@pytest.mark.parametrize("effort", ["high", None])
def test_an_effort_that_anthropic_would_ignore_is_told_of(effort):
    with ScriptedServer("hi") as server:
        connection, told = resolve(EndpointSettings(model="m", base_url=server.url, reasoning_effort=effort)), []
        connection.settings.base_url = "https://api.anthropic.com/v1"  # Only its name: requests go to `url`.
        with Endpoint(connection, on_retry=told.append) as llm:
            notes = llm.complete(REQUEST).notes
    assert notes == told and ["ignores --reasoning-effort" in note for note in notes] == [True] * bool(effort)
    assert "reasoning_effort" not in server.requests[0].body
