"""An OpenAI-compatible server on loopback that answers from a script and records what it is asked.

with ScriptedServer(error(429, "slow down"), "the reply's text") as server:
    ...  # use server.url
    assert server.requests[0].body["model"] == "m"
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    path: str
    headers: dict
    """By lower-case name."""
    body: dict


@dataclass
class Response:
    pieces: list
    """Strings or bytes, each sent as one HTTP chunk."""
    status: int = 200
    content_type: str = "text/event-stream"
    headers: dict = field(default_factory=dict)
    then: str = "end"
    """`end`; `drop` the connection; or `hang`, sending keep-alive comments until either side closes."""


def event(data):
    return f"data: {json.dumps(data)}\n\n"


def delta(finish=None, **fields):
    return event({"model": "scripted", "choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def reply(text, *, finish="stop", usage=None, reasoning=None, reasoning_field="reasoning_content"):
    """A streamed reply. `usage` is the server's object, or False for none; by default a token is three characters."""

    def respond(request):
        pieces = [delta(role="assistant")]
        if reasoning:
            pieces.append(delta(content=None, **{reasoning_field: reasoning}))
        pieces += [delta(content=text[start : start + 200]) for start in range(0, len(text), 200)]
        pieces.append(delta(finish))
        if usage is not False:
            read = sum(len(message["content"]) for message in request.body["messages"]) // 3
            counts = usage or {"prompt_tokens": read, "completion_tokens": len(text) // 3}
            pieces.append(event({"choices": [], "usage": counts}))
        return Response([*pieces, "data: [DONE]\n\n"])

    return respond


def whole(body, status=200, **headers):
    """A JSON body that is no stream."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response([json.dumps(body, indent=1)], status, "application/json", headers)


def error(status, message, code=None, **headers):
    return whole({"error": {"message": message, "code": code}}, status, **headers)


def hang(text=""):
    """A reply that begins and never ends."""
    return Response([delta(content=text)], then="hang")


def limited(text, *, needs, default, most=None, refusal=None):
    """A model whose reply takes `needs` tokens. A limit above `most` gets `refusal`, or is lowered without a word."""

    def respond(request):
        limit = request.body.get("max_tokens") or default
        if most and limit > most and refusal:
            return refusal
        written = min(needs, limit, most or limit)
        usage = {"prompt_tokens": len(request.body["messages"][-1]["content"]), "completion_tokens": written}
        return reply(text, usage=usage) if written == needs else reply("Let me think", finish="length", usage=usage)

    return respond


class ScriptedServer:
    """Each step answers one request, and the last step answers all further ones.

    A step is a reply's text, a `Response`, or a function from a `Received` to a step.
    """

    def __init__(self, *steps):
        self.steps = list(steps)
        self.requests = []
        self.stopping = threading.Event()
        self._arrived = threading.Condition()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.script = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._http.shutdown()
        self._http.server_close()

    def wait_for_requests(self, count, timeout=120):
        with self._arrived:
            assert self._arrived.wait_for(lambda: len(self.requests) >= count, timeout), "the request never came"

    def respond(self, request):
        with self._arrived:
            step = self.steps[min(len(self.requests), len(self.steps) - 1)]
            self.requests.append(request)
            self._arrived.notify_all()
        while not isinstance(step, Response):
            step = reply(step) if isinstance(step, str) else step(request)
        return step


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        data = self.rfile.read(length)
        self.close_connection = True
        if len(data) < length:  # The client was killed while it sent.
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.script.respond(Received(self.path, headers, json.loads(data)))
        with suppress(ConnectionError):
            self._send(response)

    def _send(self, response):
        self.send_response(response.status)
        headers = {"Content-Type": response.content_type, "Transfer-Encoding": "chunked", "Connection": "close"}
        for name, value in (headers | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in filter(None, response.pieces):
            self._chunk(piece.encode() if isinstance(piece, str) else piece)
        while response.then == "hang" and not self.server.script.stopping.wait(0.02):
            self._chunk(b": keep-alive\n\n")
        if response.then == "end":
            self._chunk(b"")

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass
