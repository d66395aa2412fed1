"""The languages that kernels are written in. A new one is a file with a `Language`, and an entry here."""

from kernelagent.sandbox.languages.inline import CPP, CUDA
from kernelagent.sandbox.languages.language import Language

LANGUAGES = (CUDA, CPP)


def language_for(kind: str) -> Language:
    """The one that is used on this kind of device."""
    return next(language for language in LANGUAGES if language.kind == kind)
