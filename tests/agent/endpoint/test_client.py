import asyncio
import base64
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scripted_server import Response, ScriptedServer, delta, error, event, hang, reply, whole

from kernelagent.agent.llm.endpoint.accounting import price_known
from kernelagent.agent.llm.endpoint.client import Endpoint
from kernelagent.agent.llm.endpoint.settings import resolve
from kernelagent.agent.llm.interface import ContextOverflow, OutOfTime
from kernelagent.errors import EndpointError, UsageError
from kernelagent.prompts.reply import MAX_REPLY_CHARACTERS, read_reply
from kernelagent.runs.exchange import EndpointSettings, Message, Request, Usage

KEY = "sk-test-0123456789abcdefghij"
USAGE = {"prompt_tokens": 1000, "completion_tokens": 500}


def asking(text="question"):
    messages = [Message(role="system", content="rules"), Message(role="user", content=text)]
    return Request(id="a1", number=1, messages=messages)


def test_a_streamed_reply(connect):
    text = "é\u2028😀" * 150
    llm, server = connect(reply(text, usage=USAGE))
    answer = llm.complete(asking())
    assert (answer.text, answer.cut_off, answer.model) == (text, False, "scripted")
    assert answer.usage == Usage(input_tokens=1000, output_tokens=500)
    assert {("a1", 200), ("a1", 450)} <= set(server.progress)
    [request] = server.requests
    assert request.path == "/v1/chat/completions"
    assert set(request.body) == {"model", "messages", "stream", "stream_options"}
    assert "authorization" not in request.headers


def test_the_settings_and_the_key_are_sent(connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    llm, server = connect("hi", temperature=0, max_tokens=9, reasoning_effort="low", extra_body={"top_k": 3})
    llm.complete(asking())
    [request] = server.requests
    assert request.body.items() >= {"temperature": 0, "max_tokens": 9, "reasoning_effort": "low", "top_k": 3}.items()
    assert request.headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("own_key", ["", "from-the-file"])
def test_a_url_from_the_file_gets_nothing_of_the_environments(monkeypatch, own_key):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"api-key: {KEY}\nauthorization: Bearer {KEY}")
    with ScriptedServer(error(401, "Who is it?")) as server:
        Path(".env").write_text(f"OPENAI_BASE_URL={server.url}\nOPENAI_API_KEY={own_key}")
        with Endpoint(resolve(EndpointSettings(model="m"))) as llm, pytest.raises(UsageError) as raised:
            llm.complete(asking())
    assert KEY not in repr(server.requests)
    assert server.requests[0].headers.get("authorization", "") == (own_key and f"Bearer {own_key}")
    assert ("in the environment is not sent" in str(raised.value)) == (not own_key)


def test_credentials_in_the_url_are_sent_and_never_shown(connect):
    llm, server = connect(
        error(401, "hunter2 and abcdef are wrong"), url=lambda url: url.replace("//", "//me:hunter2@") + "?token=abcdef"
    )
    with pytest.raises(UsageError, match=r"\*\*\* and \*\*\* are wrong") as raised:
        llm.complete(asking())
    assert "hunter2" not in str(raised.value)
    assert server.requests[0].path == "/v1/chat/completions?token=abcdef"
    assert server.requests[0].headers["authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_a_reply_cut_off_while_reasoning(connect, field):
    llm, _ = connect(reply("", finish="length", reasoning="hmm", reasoning_field=field))
    answer = llm.complete(asking())
    assert (answer.text, answer.reasoning, answer.cut_off) == ("", "hmm", True)


def test_a_stream_split_anywhere(connect):
    stream = (delta(content="\ud83d") + delta(content="\ude00 \ud83d") + delta("stop")).replace("\n", "\r\n").encode()
    llm, _ = connect(Response([bytes([byte]) for byte in stream], content_type="text/plain"))
    assert llm.complete(asking()).text == "😀 \ufffd"


def test_a_server_that_does_not_stream(connect):
    llm, _ = connect(whole({"choices": [{"message": {"content": "hi"}, "finish_reason": "length"}], "usage": USAGE}))
    answer = llm.complete(asking())
    assert (answer.text, answer.cut_off, answer.usage.output_tokens) == ("hi", True, 500)


@pytest.mark.parametrize(
    "step",
    [
        Response(["\n ", "\n", '{"choices": [{"message":', '{"content": "hi"}}]}']),
        Response([": waiting\n\n", delta("stop", content="hi").strip()], content_type="application/json"),
    ],
    ids=["JSON after keep-alives", "a stream whose last event is left open"],
)
def test_a_mislabelled_body(connect, step):
    assert connect(step)[0].complete(asking()).text == "hi"


PASSING_FAULTS = {
    "500": (error(500, "oops"), "oops"),
    "429": (error(429, "Too many tokens, please wait"), "please wait"),
    "gateway page": (Response(["<html>bad gateway</html>"], 502, "text/html"), "web page"),
    "200 with an error": (whole({"error": {"message": "overloaded"}}), "overloaded"),
    "200 with a detail": (whole({"detail": "overloaded"}), "overloaded"),
    "200 with HTML": (Response(["<!doctype html><p>sign in"], content_type="text/html"), "web page"),
    "JSON as a stream": (Response(['{"error": "overloaded"}']), "overloaded"),
    "empty": (Response([]), "ended before"),
    "no finish reason": (Response([delta(content="par"), "data: [DONE]\n\n"]), "ended before"),
    "dropped": (Response([delta(content="par")], then="drop"), "connection broke"),
    "broken JSON": (Response([delta(content="par"), 'data: {"choi']), "broken JSON"),
    "error in the stream": (Response([delta(content="par"), event({"error": {"message": "lost"}})]), "lost"),
    "error as the finish": (Response([delta("error", content="par")]), "broke off"),
    "endless event": (Response(["data: " + "x" * (17 << 20)]), "byte limit"),
    "endless JSON": (Response(["{" + " " * (17 << 20), " "]), "16 MiB"),
    "odd shapes": (Response([event({"choices": [None, {"delta": 3}], "usage": "x"})]), "ended before"),
}


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_reported(connect, fault):
    step, words = PASSING_FAULTS[fault]
    llm, server = connect(step, "whole", step)
    assert llm.complete(asking()).text == "whole"
    assert words in server.told[0]
    with pytest.raises(EndpointError, match=f"{words}.*3 tries.*resume"):
        llm.complete(asking())
    assert len(server.requests) == 5


GEMINI_KEY = [{"error": {"code": 400, "message": "API key not valid.", "status": "INVALID_ARGUMENT"}}]


@pytest.mark.parametrize(
    ("step", "kind", "words"),
    [
        (error(401, f"{'x' * 490} {KEY}"), UsageError, "Set OPENAI_API_KEY"),
        (error(403, f"not for {KEY}"), UsageError, "denied"),
        (whole(GEMINI_KEY, 400), UsageError, "API key not valid. Set OPENAI_API_KEY"),
        (whole({"error": {"code": 401, "message": "who?"}}), UsageError, "Set OPENAI_API_KEY"),
        (error(404, "The model `m` does not exist"), UsageError, "no model 'm'.*--model"),
        (whole({"detail": "Not Found"}, 404), UsageError, "/v1"),
        (error(429, "You exceeded your current quota", "insufficient_quota"), EndpointError, "out of credit"),
        (error(402, "Pay up"), EndpointError, "out of credit"),
        (error(429, "later", Retry_After="7200"), EndpointError, "120 minutes"),
        (error(400, "max_tokens is too large: at most 5 completion tokens"), UsageError, "at most 5.*--max-tokens"),
        (error(400, "Unsupported value: 'reasoning_effort' does not support 'odd'"), UsageError, "'odd'"),
        (error(400, "Invalid 'temperature': above the maximum"), UsageError, "above the maximum"),
        (error(400, "\x1b[2Jno"), UsageError, r"400: \[2Jno"),
    ],
)
def test_what_no_retry_can_cure_stops_at_once(connect, monkeypatch, step, kind, words):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    llm, server = connect(step, temperature=9, max_tokens=9, reasoning_effort="odd")
    with pytest.raises(kind, match=words) as raised:
        llm.complete(asking())
    assert len(server.requests) == 1
    assert KEY[:6] not in str(raised.value)


def test_an_echoed_key_stays_out_of_the_reply(connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    llm, server = connect(error(500, KEY), f"your key is {KEY}")
    assert llm.complete(asking()).text == "your key is ***"
    assert KEY not in server.told[0]


def test_a_long_retry_after_is_waited_for(connect):
    llm, server = connect(error(429, "later", Retry_After="150"))
    with pytest.raises(OutOfTime):
        llm.complete(asking(), seconds=3)
    assert len(server.requests) == 1
    assert "in 150 s" in server.told[0]


def test_a_server_that_is_not_there():
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        flags = EndpointSettings(model="m", base_url=f"http://127.0.0.1:{bound_but_deaf.getsockname()[1]}/v1")
        with Endpoint(resolve(flags), delays=[0] * 9) as llm, pytest.raises(EndpointError, match=r"no connec.*3 tries"):
            llm.complete(asking())


def test_keep_alives_do_not_put_off_the_deadline(connect, monkeypatch):
    monkeypatch.setenv("KERNELAGENT_REPLY_SECONDS", "0.3")
    llm, _ = connect(hang("par"))
    with pytest.raises(EndpointError, match=r"KERNELAGENT_REPLY_SECONDS.*2 tries"):
        llm.complete(asking())


def test_closing_aborts_the_requests_under_way(connect):
    llm, server = connect(hang())
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(llm.complete, asking()) for _ in range(3)]
        server.wait_for_requests(3)
        llm.close()
        assert all(isinstance(call.exception(60), EndpointError) for call in calls)
    with pytest.raises(EndpointError):
        llm.complete(asking())


def test_it_works_inside_an_event_loop_as_in_a_notebook(connect):
    async def cell():
        return connect("hi")[0].complete(asking()).text

    assert asyncio.run(cell()) == "hi"


def test_a_finished_reply_survives_a_break_before_its_counts(connect):
    llm, server = connect(Response([delta("stop", content="12345678")], then="drop"))
    answer = llm.complete(asking())
    assert (answer.text, answer.usage.output_tokens, answer.usage.estimated) == ("12345678", 2, True)
    assert len(server.requests) == 1


def test_an_endless_reply_is_stopped_and_refused(connect):
    llm, _ = connect(hang("x" * (MAX_REPLY_CHARACTERS + 1)))
    answer = llm.complete(asking())
    assert "limit" in read_reply(answer.text, answer.cut_off).problem


def refusing(**refusals):
    return lambda request: next((step for name, step in refusals.items() if name in request.body), "hi")


def test_a_reasoning_models_refusals_are_learnt_once(connect):
    step = refusing(
        max_tokens=error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        temperature=error(400, "Unsupported value: 'temperature' does not support 0.5 with this model."),
    )
    llm, server = connect(step, temperature=0.5, max_tokens=9)
    for answer in (llm.complete(asking()), llm.complete(asking())):
        assert "--temperature" in answer.notes[0]
    assert len(server.requests) == 4
    assert server.requests[-1].body["max_completion_tokens"] == 9


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("stream_options", whole([{"error": {"message": 'Unknown name "stream_options": Cannot find field.'}}], 400)),
        (
            "stream_options",
            whole({"detail": [{"loc": ["stream_options"], "msg": "No.", "input": "v1/responses"}]}, 422),
        ),
        ("reasoning_effort", whole({"detail": "Unsupported fields in the request: {'reasoning_effort'}"}, 422)),
        ("stream", error(400, "Unsupported value: 'stream' does not support true with this model.")),
    ],
)
def test_a_refused_field_is_left_out(connect, name, step):
    llm, server = connect(refusing(**{name: step}), reasoning_effort="low")
    assert llm.complete(asking()).text == "hi"
    assert [name in request.body for request in server.requests] == [True, False]


def test_a_template_with_no_system_role(connect):
    llm, server = connect(error(400, "System role not supported"), "hi")
    llm.complete(asking())
    assert server.requests[1].body["messages"] == [{"role": "user", "content": "rules\n\nquestion"}]


@pytest.mark.parametrize("cut_off", [False, True])
def test_a_model_that_answers_only_on_the_responses_api(connect, cut_off):
    end = {"usage": {"input_tokens": 7, "output_tokens": 5}}
    if cut_off:
        end["incomplete_details"] = {"reason": "max_output_tokens"}
    events = [
        {"type": "response.created", "response": {"error": None}},
        {"type": "response.reasoning_summary_text.delta", "delta": "hmm"},
        {"type": "response.output_text.delta", "delta": "hi"},
        {"type": "response.incomplete" if cut_off else "response.completed", "response": end},
    ]
    llm, server = connect(
        error(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        Response([event({"type": "response.failed", "response": {"error": {"message": "try again"}}})]),
        Response([f"event: {data['type']}\n{event(data)}" for data in events]),
        max_tokens=9,
        reasoning_effort="high",
    )
    answer = llm.complete(asking())
    assert (answer.text, answer.reasoning, answer.cut_off, answer.usage.input_tokens) == ("hi", "hmm", cut_off, 7)
    request = server.requests[-1]
    assert request.path == "/v1/responses"
    assert request.body.items() >= {"max_output_tokens": 9, "reasoning": {"effort": "high"}, "store": False}.items()
    assert request.body["input"][1] == {"role": "user", "content": "question"}


@pytest.mark.parametrize(
    "step",
    [
        error(400, "Too long.", "context_length_exceeded"),
        error(400, "The input exceeds the context window.", "invalid_prompt"),
        whole({"object": "error", "message": "This model's maximum context length is 4096 tokens."}, 400),
        error(500, "the request exceeds the available context size, try increasing it"),
        error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        whole([{"error": {"message": "The input token count exceeds the maximum number of tokens allowed"}}], 400),
        error(429, "Request too large for m on tokens per min"),
        Response(["<html>"], 413, "text/html"),
    ],
)
def test_context_overflow(connect, step):
    llm, _ = connect(step, max_tokens=9)
    with pytest.raises(ContextOverflow):
        llm.complete(asking())


def test_a_limit_that_counts_against_the_context_gives_way_for_that_request(connect):
    step = error(400, "'max_tokens' or 'max_completion_tokens' is too large. The maximum context length is 4096 tokens")
    llm, server = connect(step, "hi", max_tokens=4000)
    assert "room" in llm.complete(asking()).notes[0]
    assert llm.complete(asking()).notes == []
    assert [request.body.get("max_tokens") for request in server.requests] == [4000, None, 4000]


def test_a_request_past_the_given_context_is_not_sent(connect):
    llm, server = connect("hi", context=100)
    with pytest.raises(ContextOverflow, match="--context"):
        llm.complete(asking("word " * 200))
    assert server.requests == []


def test_silent_truncation_is_noticed(connect):
    llm, server = connect(reply("hi", usage={"prompt_tokens": 4096}), reply("hi", usage={"prompt_tokens": 3000}), "hi")
    request = asking("word " * 8000)
    with pytest.raises(ContextOverflow, match="OLLAMA_CONTEXT_LENGTH"):
        llm.complete(request)
    assert llm.complete(request).notes == server.told != []
    assert llm.complete(request).notes == []


def test_a_local_model_is_not_billed_as_the_hosted_one(connect):
    llm, _ = connect("hi", model="gpt-4o")
    assert not price_known(llm._connection)
    assert llm.complete(asking()).usage.cost_usd is None


def test_given_prices_count_a_broken_try_too(connect, monkeypatch):
    monkeypatch.setenv("KERNELAGENT_PRICES", "1, 10")
    llm, _ = connect(Response([delta(content="x" * 400)], then="drop"), reply("hi", usage=USAGE))
    usage = llm.complete(asking()).usage
    assert price_known(llm._connection)
    assert (usage.input_tokens, usage.output_tokens, usage.estimated) == (1003, 600, True)
    assert usage.cost_usd == pytest.approx(0.007003)


def test_the_servers_own_cost_and_total_count(connect):
    llm, _ = connect(reply("hi", usage=USAGE | {"cost": 0.25, "total_tokens": 1800}))
    assert llm.complete(asking()).usage == Usage(input_tokens=1000, output_tokens=800, cost_usd=0.25)
