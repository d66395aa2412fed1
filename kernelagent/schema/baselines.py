"""The ways in which PyTorch itself can run a task. A new one is an entry in `METHODS`."""

import itertools
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from pydantic import BaseModel, computed_field

Level = Literal["eager", "both", "best"]
"""The values of `--baseline`. Each includes those before it."""


class Method(NamedTuple):
    name: str
    title: str
    level: Level
    backend: str | None = None
    """Any that `torch.compile` knows. None: it is not compiled."""
    mode: str = "default"
    """Inductor's."""
    frozen: bool = False
    """With Inductor's freezing, which packs and folds the weights. Only under `--frozen-weights`."""


_AUTOTUNE = "max-autotune-no-cudagraphs"
METHODS = [
    Method("eager", "eager PyTorch", "eager"),
    Method("compile", "torch.compile", "both", "inductor"),
    Method("max-autotune", "max-autotune", "best", "inductor", _AUTOTUNE),
    Method("frozen", "torch.compile with freezing", "both", "inductor", frozen=True),
    Method("max-autotune-frozen", "max-autotune with freezing", "best", "inductor", _AUTOTUNE, frozen=True),
]


class Baseline(NamedTuple):
    """On a GPU, each method is also replayed as a CUDA graph, and also run with TF32 matmuls."""

    method: Method
    tf32: bool
    graph: bool

    @property
    def name(self) -> str:
        return self.method.name + "+tf32" * self.tf32 + "+graph" * self.graph

    @property
    def title(self) -> str:
        return self.method.title + " with TF32" * self.tf32 + " in a CUDA graph" * self.graph

    @property
    def level(self) -> Level:
        """TF32 takes a compilation of its own."""
        return "best" if self.tf32 and self.method.backend else self.method.level


BASELINES = {each.name: each for each in itertools.starmap(Baseline, itertools.product(METHODS, *[(False, True)] * 2))}
PLAIN = ("eager", "compile")
"""These are timed beside every candidate, with all of PyTorch's switches at their defaults."""


def up_to(level: Level, *, frozen: bool = False) -> list[Baseline]:
    levels = get_args(Level)
    allowed = (each for each in BASELINES.values() if frozen or not each.method.frozen)
    return [each for each in allowed if levels.index(each.level) <= levels.index(level)]


def title(name: str) -> str:
    return BASELINES[name].title if name in BASELINES else name


def uses_tf32(name: str) -> bool:
    return name in BASELINES and BASELINES[name].tf32


def fastest(times: Mapping[str, float], *, tf32: bool = False) -> str | None:
    """The name of the best baseline. Unless `tf32`, only those count that are as accurate as the reference."""
    return min((name for name in times if tf32 or not uses_tf32(name)), key=times.__getitem__, default=None)


class BaselineTimes(BaseModel):
    baselines_ms: dict[str, float] = {}
    """By the baselines' names."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def eager_ms(self) -> float | None:
        return self.baselines_ms.get("eager")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def compile_ms(self) -> float | None:
        return self.baselines_ms.get("compile")

    @property
    def best_baseline(self) -> str | None:
        return fastest(self.baselines_ms)

    @property
    def best_ms(self) -> float | None:
        return self.baselines_ms.get(self.best_baseline or "")

    @property
    def notable_ms(self) -> dict[str, float]:
        """The plain baselines, the best one, and the best with TF32 if that is another."""
        names = [*PLAIN, self.best_baseline, fastest(self.baselines_ms, tf32=True)]
        return {name: self.baselines_ms[name] for name in names if name in self.baselines_ms}
