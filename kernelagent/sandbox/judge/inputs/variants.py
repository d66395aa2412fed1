"""The kinds of input and of weights that a candidate is checked on, and those that a task turns off."""

from typing import NamedTuple

from kernelagent.sandbox.judge.refusal import Unfit


class Variant(NamedTuple):
    """The first few vary the random numbers that `get_inputs` draws. Those with `advice` edit what it returns."""

    description: str
    signed: bool = False
    outliers: bool = False
    ramp: bool = False
    negative: bool = False
    factor: tuple[float, float] | None = None
    advice: str = ""
    """For a candidate that is wrong on this kind of input."""
    shifted: bool = False
    """The values are far from zero, so a relative change in them is a large share of their spread."""
    repeating: bool = False
    """Many values are equal, so rounding errors add up where they would otherwise cancel."""
    discrete: bool = False
    """It may change masks or integers, which may put an index out of range on one draw and not on another."""
    masked: bool = False
    """It holds -inf, which may pass through to the output."""

    @property
    def edited(self) -> bool:
        return bool(self.advice)

    @property
    def adds_signs(self) -> bool:
        return self.signed or self.outliers or self.negative

    @property
    def keeps_scale(self) -> bool:
        return not (self.factor or self.outliers or self.edited)


_LARGE = (95, 100)
"""Always enough for the exponential of a value near 1 to overflow float32, which takes 88.7."""
_ON_MEANS = "Subtract the mean before squaring (no E[x²] - E[x]²), and start a minimum or maximum at infinity."
_ON_ZEROS = "Keep the reference's epsilons and clamps, and look for 0 / 0 and for > in place of >=."
VARIANTS = {
    "own": Variant("the task's own inputs"),
    "outliers": Variant("inputs with a few outliers of both signs, two of them at the end", outliers=True),
    "large": Variant("inputs scaled by 95 to 100", factor=_LARGE),
    "signed": Variant("signed inputs", signed=True),
    "signed_large": Variant("signed inputs scaled by 95 to 100", signed=True, factor=_LARGE),
    "signed_small": Variant("signed inputs scaled by 0.01 to 0.03", signed=True, factor=(0.01, 0.03)),
    "ramp": Variant("signed inputs whose scale rises from the first element to the last", signed=True, ramp=True),
    "negative": Variant("inputs that are all negative", negative=True),
    "unstructured": Variant(
        "inputs without the structure that get_inputs builds",
        advice="Rely on no triangle, symmetry, sign, order or constant that get_inputs happens to give. "
        "A float mask, weight or target may hold any value.",
        discrete=True,
    ),
    "large_mean": Variant("positive inputs whose mean is 100 times their spread", advice=_ON_MEANS, shifted=True),
    "negative_mean": Variant("negative inputs whose mean is 100 times their spread", advice=_ON_MEANS, shifted=True),
    "zero_rows": Variant("inputs with rows of zeros", advice=_ON_ZEROS, repeating=True),
    "zeros": Variant("inputs that are all zeros", advice=_ON_ZEROS, repeating=True),
    "ties": Variant(
        "inputs with many equal values",
        advice="argmax, max, min and a stable sort take the first of equal values, and topk names no index twice.",
        repeating=True,
    ),
    "minus_inf": Variant(
        "inputs that are masked with -inf, at the start of a row too",
        advice="While a running maximum is still -inf, subtracting it gives NaN. So does 0 times -inf.",
        masked=True,
        discrete=True,
    ),
    "masks": Variant(
        "other masks (mixed, all true, all false, and with rows that are all false)",
        advice="Read the mask, assume no pattern in it, and treat an empty row as the reference does.",
        discrete=True,
    ),
    "repeats": Variant(
        "integers that repeat, while others never occur",
        advice="An index may come many times, so accumulate, with atomics where threads can meet. "
        "A segment or a class may be empty.",
        discrete=True,
    ),
    "special_integers": Variant(
        "special integers (the ends of the range, 0, -1, -100 or a constant of the module's)",
        advice="Treat ignored labels, padding and negative indices as the reference does.",
        discrete=True,
    ),
}
WEIGHTS = {"negative_weights": "negative scales and gates", "zero_weights": "scales and gates that are zero"}

_NAMES = [*list(VARIANTS)[1:], *WEIGHTS]
_GROUPS = {name: [name] for name in _NAMES} | {
    "signed": [*(name for name, variant in VARIANTS.items() if variant.adds_signs), "negative_mean", "minus_inf"],
    "large": ["outliers", "large", "signed_large", "large_mean", "negative_mean", "minus_inf"],
    "small": ["signed_small"],
    "large_mean": ["large_mean", "negative_mean"],
    "zeros": ["zeros", "zero_rows"],
    "ties": ["ties", "zeros", "zero_rows", "minus_inf"],
    "all": _NAMES,
}
"""A word turns off every variant that it describes, so that it is enough to keep inputs inside a domain."""


def skipped_variants(task: object) -> list[str]:
    words = getattr(task, "SKIP_VARIANTS", [])
    choices = f"Choose from {', '.join(sorted(_GROUPS))}."
    if not isinstance(words, list | tuple | set | frozenset):
        raise Unfit(f'SKIP_VARIANTS must be a list of names, such as ["signed"]. {choices}')
    if unknown := [word for word in words if not isinstance(word, str) or word not in _GROUPS]:
        raise Unfit(f"SKIP_VARIANTS names {unknown[0]!r:.80}, which cannot be turned off. {choices}")
    return [name for name in _NAMES if any(name in _GROUPS[word] for word in words)]
