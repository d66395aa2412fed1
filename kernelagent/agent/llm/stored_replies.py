"""Replies taken from files, in place of a model's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from kernelagent.agent.llm.interface import OutOfReplies
from kernelagent.errors import UsageError
from kernelagent.prompts.reply import MAX_REPLY_CHARACTERS
from kernelagent.runs.exchange import Reply, Request, Usage
from kernelagent.tasks.discovery import natural_order


class StoredReplies:
    """One file, or a folder's files in name order: the first answers a run's first request, and so on."""

    def __init__(self, path: Path) -> None:
        self._files = files_at(path)
        if not self._files:
            raise UsageError(f"There are no replies at {path}. Give a text file, or a folder with one for each reply.")
        self.limit = len(self._files)

    def complete(self, request: Request, seconds: float | None = None) -> Reply:
        if not 1 <= request.number <= self.limit:
            raise OutOfReplies
        return Reply(text=read_reply_file(self._files[request.number - 1]), usage=Usage(cost_usd=0))


def files_at(path: Path) -> list[Path]:
    """The file itself, or a folder's files in name order, without the hidden ones."""
    try:
        found = list(path.iterdir()) if path.is_dir() else [path]
        files = [file for file in found if file.is_file() and (file == path or not file.name.startswith("."))]
    except OSError as error:
        raise UsageError(f"Cannot read the replies in {path}: {error.strerror}.") from None
    return sorted(files, key=lambda file: natural_order(file.name))


def read_reply_file(path: Path) -> str:
    """The file's text. Of one past the size limit, just enough is read for the reply reader to refuse it."""
    with open_text(path) as text:
        return text.read(MAX_REPLY_CHARACTERS + 1)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """As editors and shells save it: UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="replace") as text:
            yield text
    except OSError as error:
        raise UsageError(f"Cannot read the reply {path}: {error.strerror}.") from None
