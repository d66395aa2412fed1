"""Where does a model's time go, by class of submodule?"""

import html
import statistics
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from kernelagent.models.examples import Call, calls_of, gpus_of, undisturbed
from kernelagent.models.fusion import warn_of_bypassed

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

    One example is a tensor, a tuple of positional arguments or a dict of keywords. A list holds several.
    """
    calls = calls_of(model, example_inputs)
    with undisturbed(model, calls):
        passes = [_Pass(model, calls) for _ in range(1 + _PASSES)][1:]
        warn_of_bypassed(model, calls, passes[0].calls)
    total = statistics.median(each.time[model] for each in passes)
    instances: dict[type, dict[nn.Module, str]] = defaultdict(dict)
    for path, module in model.named_modules():
        if module is not model and passes[0].calls[module]:
            instances[type(module)][module] = path
    spots = [_hotspot(cls, paths, passes, total) for cls, paths in instances.items()]
    return Hotspots(sorted(spots, key=lambda spot: -spot.share))


class _Pass:
    """The times of one pass. On a GPU they are read off its own timeline, so that nothing waits for a launch."""

    def __init__(self, model: nn.Module, calls: list[Call]) -> None:
        self.time: dict[nn.Module, float] = defaultdict(float)
        self.own: dict[nn.Module, float] = defaultdict(float)
        self.by_class: dict[type, float] = defaultdict(float)
        """An instance inside another of its class counts once."""
        self.calls: Counter[nn.Module] = Counter()
        self._gpus = gpus_of(model, calls)
        self._stream = torch.cuda.current_stream(self._gpus[0]) if len(self._gpus) == 1 else None
        self._marks: list[tuple[nn.Module, bool, Any]] = []
        self._run(model, calls)
        self._add_up(model)

    def _run(self, model: nn.Module, calls: list[Call]) -> None:
        with ExitStack() as hooks:
            for module in model.modules():
                if module is not model and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._enter))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            for call in calls:
                self._synchronize()
                self._enter(model)
                model(*call.args, **call.kwargs)
                self._leave(model)
        self._synchronize()

    def _enter(self, module: nn.Module, *_: object) -> None:
        self._marks.append((module, True, self._now()))

    def _leave(self, module: nn.Module, *_: object) -> None:
        self._marks.append((module, False, self._now()))

    def _now(self) -> Any:
        if self._stream is not None:
            return self._stream.record_event(torch.cuda.Event(enable_timing=True))
        self._synchronize()  # The events of two GPUs cannot be compared.
        return time.perf_counter() * 1000

    def _synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)

    def _add_up(self, model: nn.Module) -> None:
        running: list[nn.Module] = []
        before: Any = None
        for module, enters, now in self._marks:
            if running:
                elapsed = now - before if self._stream is None else before.elapsed_time(now)
                self.own[running[-1]] += elapsed
                for each in set(running):
                    self.time[each] += elapsed
                for cls in {type(each) for each in running if each is not model}:
                    self.by_class[cls] += elapsed
            self.calls[module] += enters
            running, before = [*running, module] if enters else running[:-1], now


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
