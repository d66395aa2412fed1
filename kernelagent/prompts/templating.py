"""Puts the sections together into messages, by our templates or the user's. Those come with runs, so are untrusted."""

import itertools
import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import get_args

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kernelagent.errors import UsageError
from kernelagent.prompts.brief import Goal
from kernelagent.prompts.sections import SECTIONS

MESSAGES = ("system.md.jinja", "user.md.jinja")
VARIABLES = (*SECTIONS, "kind", "goal")
_OURS = "kernelagent/"
_MAX_FILE_BYTES = 1 << 18
_MAX_MESSAGE_CHARACTERS = 1 << 22


class Templates:
    def __init__(self, own: dict[str, str]) -> None:
        ours = {name: (files("kernelagent.prompts") / "templates" / name).read_text("utf-8") for name in MESSAGES}
        self._own, self._sources = own, ours | own | {_OURS + name: text for name, text in ours.items()}
        self._jinja = ImmutableSandboxedEnvironment(
            loader=jinja2.FunctionLoader(self._load),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )

    def render(self, variables: dict[str, str]) -> list[str]:
        """The system message and the user message."""
        return [self._message(name, variables) for name in MESSAGES]

    def check(self) -> None:
        """Finds now what would otherwise fail in the middle of a run, or be ignored without a word."""
        used = {other for name in self._own for other in self._checked_references(name)}
        if None not in used and (unused := sorted(self._own.keys() - used - set(MESSAGES))):
            raise UsageError(
                f"Nothing includes the template {unused[0]}. Name it {' or '.join(MESSAGES)}, or remove it."
            )
        for kind, goal in itertools.product(("cuda", "cpu"), get_args(Goal)):
            for filled in (SECTIONS, ("task",)):
                sections = {name: f"<the {name}>\n\n" if name in filled else "" for name in SECTIONS}
                if "<the task>" not in "".join(self.render(sections | {"kind": kind, "goal": goal})).lower():
                    raise UsageError("These templates would not show the model its task. Add {{ task }} to one.")

    def _checked_references(self, name: str) -> list[str | None]:
        """The templates that this one names; None for a name that is worked out as it runs."""
        with self._blamed(name):
            tree = self._jinja.parse(self._own[name], name, name)
            # An included template also sees the variables that its includer sets.
            if name in MESSAGES and (unknown := sorted(meta.find_undeclared_variables(tree) - set(VARIABLES))):
                raise jinja2.UndefinedError(f"{unknown[0]!r} is undefined")
            references = list(meta.find_referenced_templates(tree))
            if absent := [other for other in references if other and other not in self._sources]:
                raise jinja2.TemplateNotFound(absent[0])
        return references

    def _message(self, name: str, variables: dict[str, str]) -> str:
        parts, length = [], 0
        with self._blamed(name):
            for part in self._jinja.get_template(name).generate(variables):
                parts.append(part)
                if (length := length + len(part)) > _MAX_MESSAGE_CHARACTERS:
                    raise ValueError(f"it writes more than {_MAX_MESSAGE_CHARACTERS:,} characters")
        return "".join(parts).strip()

    def _load(self, name: str) -> tuple[str, str, None] | None:
        return (self._sources[name], name, None) if name in self._sources else None

    @contextmanager
    def _blamed(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A template can raise whatever Python's operators do.
            if not self._own:
                raise
            places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
            place = next((f"{file}, line {line}" for file, line in reversed(places) if file in self._own), name)
            raise UsageError(f"The template {place}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, jinja2.TemplateNotFound):
        return f"there is no template {error.name}. Ours are {' and '.join(_OURS + name for name in MESSAGES)}."
    if isinstance(error, RecursionError):
        return f"it includes or extends itself. To build on ours, put {_OURS} before the name."
    text = (str(error) or type(error).__name__)[:300].rstrip(".")
    if isinstance(error, jinja2.UndefinedError):
        return f"{text}. The variables, all strings, are {', '.join(VARIABLES)}."
    return f"{text}."


def read_templates(folder: Path) -> dict[str, str]:
    """The text of each `*.jinja` file in the folder, by its name. Raises `UsageError` unless they work together."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix == ".jinja" and not path.name.startswith("."))
        templates = {path.name: _read(path) for path in paths}
    except NotADirectoryError:
        raise UsageError(f"{folder} is not a folder. Give the folder that holds your templates.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if templates.keys().isdisjoint(MESSAGES):
        raise UsageError(f"{folder} holds neither {' nor '.join(MESSAGES)}. Give a template one of those names.")
    Templates(templates).check()
    return templates


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than {_MAX_FILE_BYTES >> 10} KiB, the limit for a template.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"Cannot decode {path}. Save it as UTF-8.")
    return text.replace("\r\n", "\n")
