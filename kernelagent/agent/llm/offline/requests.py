"""Writes out the requests that wait for a reply: in the OpenAI Batch format, and each as text for a chat window."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kernelagent.agent.llm.endpoint.dialect import Dialect
from kernelagent.agent.llm.endpoint.quirks import NEWER_LIMIT, NO_STREAM
from kernelagent.runs.exchange import EndpointSettings, Request
from kernelagent.runs.folder import Folder
from kernelagent.runs.record import Run

REQUESTS = "requests.jsonl"
TEXTS = "requests"
REPLIES = "replies"
"""Only a place to put them. They may be anywhere."""

CUSTOM_ID = re.compile(r"\w{1,40}-[0-9]{3,}-[0-9a-f]{10}", re.ASCII)

# No server is there to object. OpenAI's reasoning models refuse max_tokens, and all its models take the newer name.
_DIALECT = Dialect(frozenset({NO_STREAM, NEWER_LIMIT}))


def custom_id(run: Run, request: Request) -> str:
    """A file name of at most 64 characters, the strictest limit among batch APIs.

    It ends in a digest of the run's start and the request's text, so a reply to any other request can't pass for it.
    """
    identity = json.dumps([run.header.created.timestamp(), request.id, [each.content for each in request.messages]])
    name = re.sub(r"\W+", "_", run.task.name, flags=re.ASCII)[:40] or "task"
    return f"{name}-{request.id}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"


def awaited(run: Run) -> dict[str, Request]:
    """By custom id."""
    return {custom_id(run, attempt.request): attempt.request for attempt in run.pending if attempt.request}


def as_text(request: Request) -> str:
    return "\n\n".join(message.content for message in request.messages) + "\n"


def write_requests(path: Path, runs: Iterable[Run], settings: EndpointSettings | None) -> None:
    """Leaves in `path` just what `runs` wait for offline, so that no request is sent and paid for twice."""
    folder, lines = Folder(path), {}
    if settings and settings.offline:
        # One that has ended in mid-round keeps its requests, but nobody should answer them.
        going_on = (run for run in runs if run.header.stop in (None, "waiting"))
        for id, request in (pair for run in going_on for pair in awaited(run).items()):
            folder.write(f"{TEXTS}/{id}.txt", as_text(request))
            body = _DIALECT.body(settings, request.messages)
            lines[id] = json.dumps({"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body})
    for name in map(Path, folder.names(TEXTS)):
        if name.suffix == ".txt" and CUSTOM_ID.fullmatch(name.stem) and name.stem not in lines:
            folder.remove(f"{TEXTS}/{name}")
    if not lines:
        folder.remove(REQUESTS)
        return
    folder.write(REQUESTS, "".join(f"{line}\n" for line in lines.values()))
    with suppress(OSError):
        (path / REPLIES).mkdir()
