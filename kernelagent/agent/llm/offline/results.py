"""Reads what came back: files of results in the OpenAI Batch format, and replies saved as `<custom_id>.md`."""

import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelagent.agent.llm.endpoint.failures import Failure, from_body
from kernelagent.agent.llm.endpoint.quirks import BLOCKED
from kernelagent.agent.llm.endpoint.transcript import Transcript
from kernelagent.agent.llm.offline.requests import CUSTOM_ID
from kernelagent.agent.llm.stored_replies import files_at, open_text, read_reply_file
from kernelagent.errors import UsageError

MAX_LINE_CHARACTERS = 16 << 20
_NOT_PLAIN_TEXT = re.compile(r"\0|\A\s*(\{\\rtf|%PDF-|<!doctype html|<html)", re.IGNORECASE)


@dataclass
class Arrival:
    """One line or file that claims to answer a request."""

    place: str
    transcript: Transcript = field(default_factory=Transcript)
    failure: str | None = None
    is_saved_text: bool = False
    """Not from an API, so nothing is known of its cost."""


@dataclass
class Results:
    arrivals: defaultdict[str, list[Arrival]] = field(default_factory=lambda: defaultdict(list))
    """By custom id."""
    damaged: list[str] = field(default_factory=list)
    """The places of the lines that are no result."""
    unread: list[str] = field(default_factory=list)
    """The files that are named like neither kind."""


def read_results(path: Path) -> Results:
    """`path` is one file of either kind, or a folder of any number of both."""
    if not os.path.exists(path):  # noqa: PTH110
        raise UsageError(f"There is no {path}. Give a batch's result file, or a folder of <custom_id>.md files.")
    results = Results()
    for file in files_at(path):
        if id := _id_in_name(file):
            results.arrivals[id].append(_saved_text(file))
        elif file.suffix.lower() in (".jsonl", ".json") or (file == path and _begins_with_a_result(file)):
            _add_lines(results, file)
        else:
            results.unread.append(str(file))
    return results


def holds_results(path: Path) -> bool:
    return any(_id_in_name(file) or _begins_with_a_result(file) for file in files_at(path))


def _id_in_name(file: Path) -> str | None:
    """Any ending will do, as an editor may add its own to `.md`."""
    stem = file.name.partition(".")[0]
    return stem if CUSTOM_ID.fullmatch(stem) and file.suffix.lower() not in (".jsonl", ".json") else None


def _begins_with_a_result(file: Path) -> bool:
    start = read_reply_file(file).lstrip()
    return start.startswith("{") and '"custom_id"' in start


def _saved_text(file: Path) -> Arrival:
    arrival = Arrival(str(file), is_saved_text=True)
    try:
        text = read_reply_file(file)
    except UsageError as error:
        arrival.failure = str(error)
        return arrival
    if _NOT_PLAIN_TEXT.search(text):  # Once stored it would use up the attempt, and could not be replaced.
        arrival.failure = "it is not plain text. Save it as plain text, in UTF-8"
    # Text copied from a web page may be indented with these, and no compiler takes them.
    arrival.transcript.text.write(text.replace("\N{NO-BREAK SPACE}", " "))
    return arrival


def _add_lines(results: Results, file: Path) -> None:
    with open_text(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
            # Files that were joined have a byte order mark in the middle.
            if line := line.strip().lstrip("\ufeff"):
                _add_line(results, line, f"{file}, line {number}")


def _add_line(results: Results, line: str, place: str) -> None:
    try:
        result = json.loads(line)
    except (ValueError, RecursionError):
        result = None
    if not (isinstance(result, dict) and isinstance(result.get("custom_id"), str)):
        results.damaged.append(place)
        return
    arrival = Arrival(place)
    try:
        arrival.transcript.add(_body(result))
    except Failure as failure:
        if failure.is_blocked:  # Left pending, it would be sent and blocked again for ever.
            arrival.transcript.finish = BLOCKED
        else:
            arrival.failure = f"{f'status {failure.status}, ' if failure.status else ''}{failure.message}"
    results.arrivals[result["custom_id"]].append(arrival)


def _body(result: dict[str, Any]) -> dict[str, Any]:
    response = result.get("response")
    if result.get("error"):
        raise from_body(result["error"])
    if not isinstance(response, dict):
        raise Failure("it is the request, not its result" if "body" in result else "it holds no response")
    body, status = response.get("body"), response.get("status_code")
    if isinstance(status, int) and status >= 300:
        raise from_body(body, status)
    if not isinstance(body, dict) or body.get("error"):
        raise from_body(body)
    return body
