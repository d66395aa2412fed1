"""The languages that kernels are written in. A new one is a file with a `Language`, and an entry here."""

from kernelagent.sandbox.languages.inline import CPP, CUDA
from kernelagent.sandbox.languages.language import Language
from kernelagent.sandbox.languages.triton import TRITON

LANGUAGES = (CUDA, TRITON, CPP)


def languages_for(kind: str, name: str | None = None) -> list[Language]:
    """Those that `--language` asks for on this kind of device. The first of each kind is its default."""
    usable = [language for language in LANGUAGES if language.kind == kind]
    return [language for language in usable if name in (language.name, "any")] or usable[:1]
