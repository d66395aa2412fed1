"""Reads what the user adds to a search, so that a bad file is refused before anything is spent."""

from collections.abc import Sequence
from pathlib import Path

from kernelagent.errors import UsageError
from kernelagent.prompts.templating import read_templates
from kernelagent.runs.record import Steering
from kernelagent.tasks.files import read_source

MAX_HINT_CHARACTERS = 8000


def read_steering(hints: Sequence[str], start_from: Sequence[str | Path], templates: str | Path | None) -> Steering:
    if sum(map(len, hints)) > MAX_HINT_CHARACTERS:
        raise UsageError(f"--hint takes {MAX_HINT_CHARACTERS:,} characters in all. For more, use --templates.")
    return Steering(
        # A shell can pass bytes that UTF-8 can't hold.
        hints=[hint.strip().encode(errors="replace").decode() for hint in hints],
        templates=read_templates(Path(templates)) if templates else {},
        start_from=[_candidate(Path(path)) for path in start_from],
    )


def _candidate(path: Path) -> str:
    if "ModelNew" not in (source := read_source(path)):
        raise UsageError(f"--start-from takes a candidate, and {path} defines no ModelNew.")
    return source
