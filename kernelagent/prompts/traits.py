"""What kind of work a task is, going by its profile. Notes and directions are chosen by this alone."""

import re
from collections import Counter
from dataclasses import dataclass

from kernelagent.prompts.brief import Brief
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.profile import Operator, Profile

_FAMILIES = {
    "attention": r"attention|transformer",
    "recurrent": r"rnn|lstm|^gru|_gru",
    "convolution": r"convolution|^conv(_?transpose)?\dd$",
    "matmul": r"^_?(add|b|badd|addb)?mm($|_)|_mm$|^(add)?mv$|^(dot|linear|matmul|einsum)$",
    "scan": r"cum(sum|prod|max|min)",
    "pooling": r"pool",
    "reduction": r"norm|softmax|loss|entropy|^(sum|mean|prod|var|std|var_mean|logsumexp|(a|arg)?m(ax|in))$",
}
"""By the name of an operator, or of a word in the source. The first that matches counts, and the rest are pointwise."""
_HEAVY = ("matmul", "convolution", "depthwise", "attention", "recurrent")
_LEAD = 0.1
"""The share from which heavy operators set the plan: once the rest is fused, they are most of what is left."""
_LAUNCH_MS = 0.005
_FEW_CHANNELS = 8
_LARGE_MATMUL_FLOPS = 5e8
_FEW_ROWS = 20
"""FLOPs for each byte of a matmul. In a half type that is about its number of rows."""


@dataclass
class Traits:
    gpu: bool
    capability: tuple[int, ...]
    shares: dict[str, float]
    """Of eager's time, by family of operators."""
    half: bool
    """The task computes in a half type."""
    half_type: str
    """That type, or else the one to use where the precision allows any."""
    double: bool
    tf32: bool | None
    """Whether PyTorch itself uses TF32 for it. None: it may."""
    exact: bool
    """It asks for float32's accuracy or more."""
    split: bool
    """Three products on tensor cores are the fastest way to its matmuls."""
    few_rows: bool
    """At some size, its matmuls do little more than read their weights."""
    many_rows: bool
    """At some size, they do more."""
    experts: bool
    backward: bool
    loss: bool
    """It has a matmul and a cross-entropy."""
    few_channels: bool
    transposed: bool
    launch_bound: bool

    def share(self, *families: str) -> float:
        return sum(self.shares.get(family, 0) for family in families)

    @property
    def lead(self) -> str:
        """The family of heavy operators that takes the most time, or else `memory`."""
        family = max(_HEAVY, key=self.share)
        return family if self.share(family) >= _LEAD else "memory"

    @property
    def hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def layers(self) -> bool:
        """Matmuls that the baseline has on tensor cores already, as in a block of a real model."""
        return self.half and self.many_rows and not (self.experts or self.backward) and self.share("matmul") >= _LEAD

    @property
    def half_convolutions(self) -> bool:
        return not self.double and (not self.exact or self.tf32 is not False)


def traits_of(brief: Brief) -> Traits:
    preparation, gpu = brief.preparation, brief.machine.kind == "cuda"
    profiles = list(filter(None, preparation.profiles))
    code = "\n".join([brief.task.source, *brief.task.helpers.values(), *(each.source for each in preparation.sources)])
    shares = _measured_shares(profiles) or _guessed_shares(code.lower())
    dtype = preparation.autocast or brief.settings.dtype or _main_dtype(preparation)
    half = dtype in ("float16", "bfloat16")
    exact = brief.settings.precision == "strict" and not half
    capability = tuple(map(int, re.findall(r"\d{1,4}", brief.machine.capability or ""))) or (0,)
    few_rows = [_has_few_rows(profile) for profile in profiles]
    return Traits(
        gpu=gpu,
        capability=capability,
        shares=shares,
        half=half,
        half_type=dtype if half else "float16",
        double=dtype == "float64",
        tf32=_uses_tf32(brief, shares) if capability >= (8,) else False,
        exact=exact,
        split=exact
        and dtype == "float32"
        and capability >= (8,)
        and (not profiles or any(map(_splitting_pays, profiles))),
        few_rows=any(few_rows),
        many_rows=not (few_rows and all(few_rows)),
        experts="expert" in code.lower() and "topk(" in code,
        backward=brief.settings.backward,
        loss="matmul" in shares and bool(re.search(r"cross_?entropy", code, re.IGNORECASE)),
        few_channels=any(_has_few_channels(profile) for profile in profiles),
        transposed=bool(re.search(r"conv_?transpose", code, re.IGNORECASE)),
        launch_bound=gpu and any(_LAUNCH_MS * profile.calls > profile.floor.ms / 4 for profile in profiles),
    )


def _measured_shares(profiles: list[Profile]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for profile in profiles:
        batched = [operator for operator in profile.operators if operator.name in ("bmm", "baddbmm")]
        # Attention that is written out shows as two batched matmuls.
        attention = batched if sum(operator.calls for operator in batched) > 1 else []
        for operator in profile.operators if profile.busy_ms > 0 else []:
            family = "attention" if operator in attention else _family_of(operator)
            shares[family] = shares.get(family, 0) + operator.ms / profile.busy_ms / len(profiles)
    return shares


def _guessed_shares(code: str) -> dict[str, float]:
    """For a run that has no profile: equal parts for whatever the source calls."""
    families = sorted({"pointwise", *map(_family, re.findall(r"\.(\w+)\(", code))})
    return dict.fromkeys(families, 1 / len(families))


def _family(name: str) -> str:
    return next((family for family, pattern in _FAMILIES.items() if re.search(pattern, name)), "pointwise")


def _family_of(operator: Operator) -> str:
    family = _family(operator.name)
    if family == "convolution" and (channels := _channels(operator)) and channels[0] > 1 == channels[1]:
        return "depthwise"
    return family


def _channels(convolution: Operator) -> tuple[int, int] | None:
    """The second extent of its input and of its weight."""
    shapes = [shape for shape in convolution.shapes if len(shape) > 1]
    return (shapes[0][1], shapes[1][1]) if len(shapes) > 1 else None


def _has_few_rows(profile: Profile) -> bool:
    matmuls = [each for each in profile.operators if _family(each.name) == "matmul"]
    return 0 < sum(each.flops for each in matmuls) < _FEW_ROWS * sum(each.bytes for each in matmuls)


def _has_few_channels(profile: Profile) -> bool:
    """In the convolutions that take most of the time, so not just in a deep network's first."""
    times = [(_channels(each), each.ms) for each in profile.operators if _family_of(each) == "convolution"]
    return 2 * sum(ms for channels, ms in times if channels and channels[0] < _FEW_CHANNELS) > sum(
        ms for _, ms in times
    )


def _main_dtype(preparation: Preparation) -> str:
    """That of the outputs; failing that, of the inputs or the weights."""
    for values in (preparation.outputs, preparation.inputs, preparation.weights):
        if dtypes := Counter(value.dtype for value in values if value.shape is not None and "float" in value.dtype):
            return dtypes.most_common(1)[0][0]
    return "float32"


def _uses_tf32(brief: Brief, shares: dict[str, float]) -> bool | None:
    # The judge goes by the output's error, which a mean at the end can hide.
    if brief.trace and any("tf32" in kernel.name for kernel in brief.trace.kernels):
        return True
    if brief.preparation.uses_tf32 is None and not shares.keys() & {"convolution", "recurrent"}:
        return False
    return brief.preparation.uses_tf32


def _splitting_pays(profile: Profile) -> bool:
    """Not for small matmuls, nor on consumer GPUs, whose tensor cores are only about twice as fast as float32."""
    flops = profile.rates.flops
    return flops.get("half", 0) > 4 * flops.get("float32", 0) and any(
        _family(each.name) in ("matmul", "attention")
        and each.dtype not in ("float16", "bfloat16")
        and each.flops >= _LARGE_MATMUL_FLOPS * each.calls
        for each in profile.operators
    )
