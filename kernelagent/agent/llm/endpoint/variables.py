"""Reads the endpoint's variables from the environment and from `./.env`, and keeps the two apart.

The file may have come with a clone, so it is given nothing of the environment's.
"""

import os
import re
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from kernelagent.errors import UsageError

KEY, URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"
_NAMES = (KEY, URL, "KERNELAGENT_MODEL", "KERNELAGENT_PRICES", "KERNELAGENT_REPLY_SECONDS")


@dataclass(frozen=True, repr=False)
class Source:
    name: str
    values: dict[str, str]
    """None is empty."""

    def get(self, variable: str) -> str | None:
        value = self.values.get(variable)
        if value and re.search(r"^\$\w|\$[{(]", value):
            raise UsageError(
                f"{variable} in {self.name} refers to a variable or a command, which is not filled in. "
                "Write the value itself, or export it from your shell."
            )
        return value


class Variables:
    """Nothing is written into `os.environ`, from where other processes would inherit it."""

    def __init__(self) -> None:
        self.environment = _source("the environment", dict(os.environ))
        self.file = _source("./.env", _read(Path(".env")))
        self.sources = (self.environment, self.file)

    def get(self, variable: str) -> str | None:
        return self.environment.get(variable) or self.file.get(variable)


def _source(name: str, values: dict[str, str]) -> Source:
    return Source(name, {each: value for each in _NAMES if (value := values.get(each, "").strip())})


def _read(path: Path) -> dict[str, str]:
    try:
        # A folder of this name is a virtual environment, and secret managers serve the file through a pipe.
        text = path.read_text("utf-8-sig", errors="replace") if path.is_file() or path.is_fifo() else ""
    except OSError as error:
        raise UsageError(f"Cannot read ./.env: {error.strerror}. Make it readable, or remove it.") from None
    bindings = list(parse_stream(StringIO(text)))
    for binding in filter(_is_unreadable, bindings):
        original, line = binding.original
        line += original.removesuffix(original.lstrip()).count("\n")
        # The line itself is not repeated, since it may hold a secret.
        named = next((f" ({name})" for name in _NAMES if name in original.upper()), "")
        raise UsageError(
            f"Cannot read line {line} of ./.env{named}. Write it as NAME=value, with any quotes closed, "
            "and save the file as UTF-8."
        )
    return {binding.key: binding.value or "" for binding in bindings if binding.key}


def _is_unreadable(binding: Binding) -> bool:
    """Were such a line passed over, and meant to name the URL, the request would go to the default one."""
    if binding.key is None:
        return binding.error
    if any(f"{name}=" in (binding.value or "") for name in _NAMES):  # Two lines have run together.
        return True
    if binding.key.upper() in _NAMES:
        return binding.key not in _NAMES or binding.value is None
    return not re.fullmatch(r"[\w.-]+", binding.key)
