"""A task as data. Only the sandbox ever runs it."""

import hashlib

from pydantic import BaseModel, ConfigDict, field_validator


class Task(BaseModel):
    """A KernelBench-format file, with the modules beside it that it imports."""

    model_config = ConfigDict(frozen=True)

    filename: str
    """The file's own name, such as `softmax.py`."""
    source: str
    """Its text, decoded and with plain newlines."""
    helpers: dict[str, str] = {}
    """The text of each helper module and data file, by its path relative to the task's folder."""

    @field_validator("filename")
    @classmethod
    def _is_a_bare_name(cls, filename: str) -> str:
        if "/" in filename:
            raise ValueError(f"{filename!r} is not a file name")
        return inside(filename)

    @field_validator("helpers")
    @classmethod
    def _stay_inside(cls, helpers: dict[str, str]) -> dict[str, str]:
        return {inside(path): text for path, text in helpers.items()}

    @property
    def name(self) -> str:
        return self.filename.removesuffix(".py")

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


def inside(path: str) -> str:
    """Runs get passed around, and these names become files."""
    if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise ValueError(f"{path!r} points outside the task's folder")
    return path
