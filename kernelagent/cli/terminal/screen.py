"""The one way to the standard streams. Whatever passes through is text, never markup or an escape sequence."""

import json
import os
import sys
from typing import IO

from pydantic import BaseModel
from rich.console import Console
from rich.text import Text

from kernelagent.runs.wording import printable

Part = str | tuple[str, str]
"""Text, or text and its style."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone, such as `head`, is no reason to lose the work or to change the exit status."""
        self.quiet = True
        _silence(self.file)


class Screen:
    def __init__(self, stream: IO[str]) -> None:
        self.console = _Console(file=stream, markup=False, emoji=False, highlight=False)

    def line(self, *parts: Part) -> None:
        """Long lines are left for the terminal to fold, so that paths and commands can be copied."""
        self.console.print(text(*parts), soft_wrap=True)

    def facts(self, facts: dict[str, str]) -> None:
        for label, value in facts.items():
            self.line((f"{label:11}", "dim"), value)

    def table(self, rows: list[list[Part]]) -> None:
        """Aligned columns under a heading. Unlike rich's tables, it never cuts a cell short."""
        cells = [[text(part) for part in row] for row in rows]
        widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
        for index, row in enumerate(cells):
            for cell, width in zip(row[:-1], widths, strict=False):
                cell.pad_right(width - cell.cell_len)
            self.console.print(Text("  ").join(row), style=None if index else "dim", soft_wrap=True)


def text(*parts: Part) -> Text:
    return Text.assemble(
        *(printable(part) if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts)
    )


def status(name: str) -> tuple[str, str]:
    return name, {"ok": "green", "harness_error": "yellow"}.get(name, "red")


def print_json(model: BaseModel) -> None:
    """One line of ASCII, so that it survives any locale and holds nothing that a terminal would obey."""
    try:
        print(json.dumps(json.loads(model.model_dump_json())), flush=True)
    except BrokenPipeError:
        _silence(sys.stdout)


def _silence(stream: IO[str]) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, stream.fileno())
    os.close(null)
