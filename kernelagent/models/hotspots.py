"""Where does a model's time go, by class of submodule?"""

import html
import statistics
from collections import Counter, defaultdict
from typing import Any

from pydantic import BaseModel
from torch import nn

from kernelagent.models.examples import Examples
from kernelagent.models.fusion import warn_of_bypassed
from kernelagent.models.timeline import timeline

_PASSES = 3


class Hotspot(BaseModel):
    """One class of submodule. Times are for one pass over all the examples."""

    name: str
    share: float
    """Of the model's time, from 0 to 1, with the submodules that it calls."""
    own_share: float
    """Without them."""
    time_ms: float
    own_ms: float
    instances: int
    """That were called."""
    calls: int
    path: str
    """Of one of its costliest instances, to pass to `capture`."""


class Hotspots(list[Hotspot]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.ljust, *[str.rjust] * (len(widths) - 2), str.ljust]
        lines = (
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in rows
        )
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for tag, row in zip(["th", *["td"] * len(self)], self._rows(), strict=True)
        )
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def _rows(self) -> list[list[str]]:
        return [["Class", "Share", "Own", "ms", "Instances", "Path"]] + [
            [
                spot.name,
                f"{spot.share:.1%}",
                f"{spot.own_share:.1%}",
                f"{spot.time_ms:.2f}",
                str(spot.instances),
                spot.path,
            ]
            for spot in self
        ]


def hotspots(model: nn.Module, example_inputs: Any) -> Hotspots:
    """Ranks the classes of the model's submodules by their share of its time on the examples.

    One example is a tensor, a tuple of positional arguments or a dict of keywords. A list holds several. A function
    of the model, such as `lambda model: model.generate(...)`, makes its own calls.
    """
    examples = Examples(model, example_inputs)
    with examples.undisturbed():
        passes = [_Pass(examples) for _ in range(1 + _PASSES)][1:]
        warn_of_bypassed(examples, passes[0].calls)
    total = statistics.median(each.total_ms for each in passes)
    instances: dict[type, dict[nn.Module, str]] = defaultdict(dict)
    for path, module in model.named_modules():
        if passes[0].calls[module]:
            instances[type(module)][module] = path
    spots = [_hotspot(cls, paths, passes, total) for cls, paths in instances.items()]
    return Hotspots(sorted(spots, key=lambda spot: -spot.share))


class _Pass:
    def __init__(self, examples: Examples) -> None:
        self.time: dict[nn.Module, float] = defaultdict(float)
        self.own: dict[nn.Module, float] = defaultdict(float)
        self.by_class: dict[type, float] = defaultdict(float)
        """An instance inside another of its class counts once."""
        self.calls: Counter[nn.Module] = Counter()
        self.total_ms, spans = timeline(examples, list(examples.model.modules())[1:])
        for span in spans:
            self.calls[span.module] += 1
            self.own[span.module] += span.ms
            self.time[span.module] += span.ms * (span.module not in span.callers)
            self.by_class[type(span.module)] += span.ms * (type(span.module) not in map(type, span.callers))
            for caller in span.callers[-1:]:
                self.own[caller] -= span.ms


def _hotspot(cls: type, paths: dict[nn.Module, str], passes: list[_Pass], total: float) -> Hotspot:
    inclusive = statistics.median(each.by_class[cls] for each in passes)
    own = statistics.median(sum(each.own[module] for module in paths) for each in passes)
    times = {path: min(each.time[module] for each in passes) for module, path in paths.items()}
    return Hotspot(
        name=cls.__name__,
        share=inclusive / total,
        own_share=own / total,
        time_ms=inclusive,
        own_ms=own,
        instances=len(paths),
        calls=sum(passes[0].calls[module] for module in paths),
        # Noise should not choose among equal layers.
        path=next(path for path, spent in times.items() if spent >= 0.75 * max(times.values())),
    )
