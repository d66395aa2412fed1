"""The kinds of input and of weights that a candidate is checked on, and those that a task turns off.

A new kind of input is one entry in `VARIANTS`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kernelagent.sandbox.judge.inputs import edits
from kernelagent.sandbox.judge.inputs.proposals import Draw, Proposals
from kernelagent.sandbox.judge.inputs.sources import Transform, add_outliers, make_negative, ramp, random_signs
from kernelagent.sandbox.judge.refusal import Unfit


class Variant(NamedTuple):
    """It has `steps` and a `factor`, which keep the structure that `get_inputs` builds, or else `draws`."""

    description: str
    groups: tuple[str, ...] = ()
    """The words in `SKIP_VARIANTS` that turn it off, besides its name. One is enough to keep inputs inside a domain."""
    steps: tuple[Transform, ...] = ()
    """Change the random numbers that `get_inputs` starts from."""
    factor: tuple[float, float] | None = None
    """The range of a factor for all continuous inputs."""
    draws: Callable[[Proposals], list[Draw]] | None = None
    """Proposes edits of what `get_inputs` returns. Qualification keeps those that the reference takes."""
    advice: str = ""
    """For a candidate that is wrong on those edits."""
    shifted: bool = False
    """The values are far from zero, so a relative change in them is a large share of their spread."""
    repeating: bool = False
    """Many values are equal, so rounding errors add up where they would otherwise cancel."""
    discrete: bool = False
    """It may change masks or integers, which may put an index out of range on one draw and not on another."""
    counts: bool = False
    """It may raise an integer that is a count, which makes the output as large as one likes."""
    masked: bool = False
    """It holds -inf, which may pass through to the output. Few references take that, so a refusal gets no note."""

    @property
    def edited(self) -> bool:
        return self.draws is not None

    @property
    def may_be_large(self) -> bool:
        return self.edited or "large" in self.groups or (self.factor is not None and self.factor[1] > 1)


def _each_float(change: Callable[..., None], **options: float) -> Callable[[Proposals], list[Draw]]:
    return partial(Proposals.each_float, change=partial(change, **options))


_LARGE = (95, 100)
"""Always enough for the exponential of a value near 1 to overflow float32, which takes 88.7."""
_ON_MEANS = "Subtract the mean before squaring (no E[x²] - E[x]²), and start a minimum or maximum at infinity."
_ON_ZEROS = "Keep the reference's epsilons and clamps, and look for 0 / 0 and for > in place of >=."
VARIANTS = {
    "own": Variant("the task's own inputs"),
    "outliers": Variant(
        "inputs with a few outliers of both signs, two of them at the end", ("signed", "large"), (add_outliers,)
    ),
    "large": Variant("inputs scaled by 95 to 100", factor=_LARGE),
    "signed": Variant("signed inputs", ("signed",), (random_signs,)),
    "signed_large": Variant("signed inputs scaled by 95 to 100", ("signed", "large"), (random_signs,), _LARGE),
    "signed_small": Variant("signed inputs scaled by 0.01 to 0.03", ("signed", "small"), (random_signs,), (0.01, 0.03)),
    "ramp": Variant(
        "signed inputs whose scale rises from the first element to the last", ("signed",), (random_signs, ramp)
    ),
    "negative": Variant("inputs that are all negative", ("signed",), (make_negative,)),
    "unstructured": Variant(
        "inputs without the structure that get_inputs builds",
        draws=Proposals.unstructured,
        advice="Rely on no triangle, symmetry, sign, order or constant that get_inputs happens to give. "
        "A float mask, weight or target may hold any value.",
        discrete=True,
    ),
    "large_mean": Variant(
        "positive inputs whose mean is 100 times their spread",
        ("large",),
        draws=_each_float(edits.shift, sign=1),
        advice=_ON_MEANS,
        shifted=True,
    ),
    "negative_mean": Variant(
        "negative inputs whose mean is 100 times their spread",
        ("signed", "large", "large_mean"),
        draws=_each_float(edits.shift, sign=-1),
        advice=_ON_MEANS,
        shifted=True,
    ),
    "zero_rows": Variant(
        "inputs with rows of zeros",
        ("zeros", "ties"),
        draws=_each_float(edits.fill_rows, value=0),
        advice=_ON_ZEROS,
        repeating=True,
    ),
    "zeros": Variant(
        "inputs that are all zeros", ("ties",), draws=_each_float(edits.fill, value=0), advice=_ON_ZEROS, repeating=True
    ),
    "ties": Variant(
        "inputs with many equal values",
        draws=_each_float(edits.equalise),
        advice="argmax, max, min and a stable sort take the first of equal values, and topk names no index twice.",
        repeating=True,
    ),
    "minus_inf": Variant(
        "inputs that are masked with -inf, at the start of a row too",
        ("signed", "large", "ties"),
        draws=Proposals.minus_inf,
        advice="Start a maximum at -inf. While it is still -inf, subtracting it gives NaN. So does 0 times -inf.",
        discrete=True,
        masked=True,
    ),
    "masks": Variant(
        "other masks (mixed, all true, all false, and with rows that are all false)",
        draws=Proposals.masks,
        advice="Read the mask, assume no pattern in it, and treat an empty row as the reference does.",
        discrete=True,
    ),
    "repeats": Variant(
        "integers that repeat, while others never occur",
        draws=Proposals.repeats,
        advice="An index may come many times, so accumulate, with atomics where threads can meet. "
        "A segment or a class may be empty.",
        discrete=True,
        counts=True,
    ),
    "special_integers": Variant(
        "special integers (the ends of the range, 0, -1, -100 or a constant of the module's)",
        draws=Proposals.special_integers,
        advice="Treat ignored labels, padding and negative indices as the reference does.",
        discrete=True,
        counts=True,
    ),
}
WEIGHTS = {
    "negative_weights": "negative scales and gates",
    "zero_weights": "scales and gates that are zero",
    "large_weights": "slopes and gates above 1",
}

_WORDS = {name: {name, "all", *variant.groups} for name, variant in VARIANTS.items() if name != "own"}
_WORDS |= {name: {name, "all"} for name in WEIGHTS}


def skipped_variants(task: object) -> list[str]:
    words = getattr(task, "SKIP_VARIANTS", [])
    known = sorted({word for some in _WORDS.values() for word in some})
    choices = f"Choose from {', '.join(known)}."
    if not isinstance(words, list | tuple | set | frozenset):
        raise Unfit(f'SKIP_VARIANTS must be a list of names, such as ["signed"]. {choices}')
    if unknown := [word for word in words if word not in known]:
        raise Unfit(f"SKIP_VARIANTS names {unknown[0]!r:.80}, which cannot be turned off. {choices}")
    return [name for name, its_words in _WORDS.items() if its_words & set(words)]
