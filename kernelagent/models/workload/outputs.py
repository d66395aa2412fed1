"""Is the patched model as accurate as the plain one?

Greedy or sampled tokens part ways at a near tie. So each output is noted and then overwritten with the plain model's,
and the run goes on to make the very calls that the plain run made.
"""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kernelagent.errors import UsageError
from kernelagent.models.workload.entries import Entries
from kernelagent.models.workload.loading import Loaded
from kernelagent.sandbox.harness.values import leaves
from kernelagent.schema.workload import Difference

Calls = list[dict[str, Tensor]]
"""For each call, its floating outputs by name."""

BOUND = 1.25
"""Times the plain model's error."""
_WITHOUT_A_TRUTH = 4
"""Times the dtype's epsilon."""
_MOST_ELEMENTS, _MOST_IN_ALL = 1 << 23, 1 << 27


def record(loaded: Loaded, entries: Entries, paths: list[str], file: Path) -> None:
    """It leaves the model in higher precision."""
    plain = _outputs(loaded, entries, [])
    if not any(plain):
        raise UsageError("The model gives no floating-point tensor, so there is nothing to compare.")
    usual = min((x.dtype for x in loaded.model.parameters() if x.is_floating_point()), key=_size, default=torch.float32)
    wide, truth = torch.float32 if usual.itemsize < 4 else torch.float64, plain
    with suppress(RuntimeError, TypeError, ValueError, AssertionError):  # It may not fit, or lack an operator.
        if wide != usual:
            _widen(loaded.model, paths, wide)
            truth = _outputs(loaded, entries, plain)
    name = "plain" if truth is plain else str(wide).removeprefix("torch.")
    torch.save({"plain": plain, "truth": truth, "name": name, "epsilon": torch.finfo(usual).eps}, file)


def compare(loaded: Loaded, entries: Entries, file: Path) -> Difference:
    saved = torch.load(file, weights_only=True)
    own = _errors(_outputs(loaded, entries, saved["plain"]), saved["truth"])
    least = _WITHOUT_A_TRUTH * saved["epsilon"] * (saved["name"] == "plain")
    found = [
        Difference(error=min(own[name], 1e30), plain=plain, allowed=max(BOUND * plain, least), truth=saved["name"])
        for name, plain in _errors(saved["plain"], saved["truth"]).items()
    ]
    return max(found, key=lambda each: each.error / max(each.allowed, 1e-30))


def _outputs(loaded: Loaded, entries: Entries, plain: Calls) -> Calls:
    calls: Calls = []

    def note(output: Any) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        found = {name: x for name, x in leaves(output, "output") if isinstance(x, Tensor) and x.is_floating_point()}
        has_room = sum(x.numel() for call in calls for x in call.values()) < _MOST_IN_ALL
        wanted = plain[len(calls)] if len(plain) > max(1, len(calls)) and not loaded.trains else {}
        calls.append({name: _sample(x) for name, x in found.items() if has_room})
        for name in found.keys() & wanted.keys():
            if found[name].shape == wanted[name].shape:
                found[name].copy_(wanted[name])

    with entries.telling(note):
        loaded.run()
    return calls


def _sample(tensor: Tensor) -> Tensor:
    step = tensor.numel() // _MOST_ELEMENTS | 1  # Odd, so that it does not keep to some of the channels.
    return (tensor if step == 1 else tensor.flatten()[::step]).detach().to("cpu", copy=True)


def _errors(calls: Calls, truth: Calls) -> dict[str, float]:
    """For each output, over all the calls. Where the truth is not finite, as a masked logit, nothing is asked."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for number, wanted in enumerate(truth):
        for name, right in wanted.items():
            got, finite = calls[number].get(name) if number < len(calls) else None, right.isfinite()
            is_like = got is not None and got.shape == right.shape
            off = (
                float((got[finite].double() - right[finite]).square().sum())
                if got is not None and is_like
                else math.nan
            )
            sums[name][0] += math.inf if math.isnan(off) else off
            sums[name][1] += float(right[finite].double().square().sum())
    return {name: math.sqrt(off / (size or 1)) for name, (off, size) in sums.items()}


def _widen(model: nn.Module, paths: list[str], dtype: torch.dtype) -> None:
    def cast(_: nn.Module, *call: Any) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, call)

    model.float() if dtype == torch.float32 else model.double()
    for path in paths:
        model.get_submodule(path).register_forward_pre_hook(cast, with_kwargs=True)


def _size(dtype: torch.dtype) -> int:
    return dtype.itemsize
