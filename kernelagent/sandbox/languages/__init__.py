"""The languages that kernels are written in. A new one is a file with a `Language`, and an entry here."""

from typing import TYPE_CHECKING, Literal

from kernelagent.sandbox.languages.inline import CPP, CUDA
from kernelagent.sandbox.languages.language import Language
from kernelagent.sandbox.languages.triton import TRITON

LANGUAGES = (CUDA, TRITON, CPP)

if TYPE_CHECKING:
    Choice = str
else:  # The values of `--language`.
    Choice = Literal[*(language.name for language in LANGUAGES if language.kind == "cuda"), "any"]


def languages_for(kind: str, name: str | None = None) -> list[Language]:
    """Those that `--language` asks for on this kind of device. The first of each kind is its default."""
    usable = [language for language in LANGUAGES if language.kind == kind]
    return [language for language in usable if name in (language.name, "any")] or usable[:1]


def languages_in(code: str, kind: str) -> list[Language]:
    """Those in which a candidate has kernels, or else the default."""
    return [language for language in languages_for(kind, "any") if language.is_in(code)] or languages_for(kind)
