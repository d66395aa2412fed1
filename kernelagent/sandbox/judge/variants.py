"""The kinds of input that a candidate is checked on, and those that a task turns off."""

from typing import NamedTuple

from kernelagent.sandbox.judge.refusal import Unfit


class Variant(NamedTuple):
    description: str
    signed: bool = False
    outliers: bool = False
    ramp: bool = False
    negative: bool = False
    factor: tuple[float, float] | None = None

    @property
    def adds_signs(self) -> bool:
        return self.signed or self.outliers or self.negative

    @property
    def keeps_scale(self) -> bool:
        return not (self.factor or self.outliers)


_LARGE = (95, 100)
"""Always enough for the exponential of a value near 1 to overflow float32, which takes 88.7."""
VARIANTS = {
    "own": Variant("the task's own inputs"),
    "outliers": Variant("inputs with a few outliers of both signs, two of them at the end", outliers=True),
    "large": Variant("inputs scaled by 95 to 100", factor=_LARGE),
    "signed": Variant("signed inputs", signed=True),
    "signed_large": Variant("signed inputs scaled by 95 to 100", signed=True, factor=_LARGE),
    "signed_small": Variant("signed inputs scaled by 0.01 to 0.03", signed=True, factor=(0.01, 0.03)),
    "ramp": Variant("signed inputs whose scale rises from the first element to the last", signed=True, ramp=True),
    "negative": Variant("inputs that are all negative", negative=True),
}
_GROUPS = {name: [name] for name in list(VARIANTS)[1:]} | {
    "signed": [name for name, variant in VARIANTS.items() if variant.adds_signs],
    "large": ["outliers", "large", "signed_large"],
    "small": ["signed_small"],
    "all": list(VARIANTS)[1:],
}
"""A word turns off every variant that it describes, so that it is enough to keep inputs inside a domain."""


def skipped_variants(task: object) -> list[str]:
    words = getattr(task, "SKIP_VARIANTS", [])
    choices = f"Choose from {', '.join(sorted(_GROUPS))}."
    if not isinstance(words, list | tuple | set | frozenset):
        raise Unfit(f'SKIP_VARIANTS must be a list of names, such as ["signed"]. {choices}')
    if unknown := [word for word in words if not isinstance(word, str) or word not in _GROUPS]:
        raise Unfit(f"SKIP_VARIANTS names {unknown[0]!r:.80}, which cannot be turned off. {choices}")
    return [name for name in VARIANTS if any(name in _GROUPS[word] for word in words)]
