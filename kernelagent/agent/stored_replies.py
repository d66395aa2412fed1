"""Replies taken from files, in place of a model's."""

import codecs
from pathlib import Path

from kernelagent.agent.llm import OutOfReplies
from kernelagent.errors import UsageError
from kernelagent.prompts.reply import MAX_REPLY_CHARACTERS
from kernelagent.runs.exchange import Reply, Request, Usage
from kernelagent.tasks.discovery import natural_order


class StoredReplies:
    """One file, or a folder's files in name order: the first answers a run's first request, and so on."""

    def __init__(self, path: Path) -> None:
        try:
            found = list(path.iterdir()) if path.is_dir() else [path]
            files = [file for file in found if file.is_file() and (file == path or not file.name.startswith("."))]
        except OSError as error:
            raise UsageError(f"Cannot read the replies in {path}: {error.strerror}.") from None
        if not files:
            raise UsageError(f"There are no replies at {path}. Give a text file, or a folder with one for each reply.")
        self._files = sorted(files, key=lambda file: natural_order(file.name))

    def __len__(self) -> int:
        return len(self._files)

    def complete(self, request: Request, seconds: float | None = None) -> Reply:
        if not 1 <= request.number <= len(self):
            raise OutOfReplies
        return Reply(text=read_reply_file(self._files[request.number - 1]), usage=Usage(cost_usd=0))


def read_reply_file(path: Path) -> str:
    """The file's text. Of one past the size limit, just enough is read for the reply reader to refuse it."""
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace") as text:
            return text.read(MAX_REPLY_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the reply {path}: {error.strerror}.") from None
