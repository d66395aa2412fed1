"""Is the patched model as accurate as the plain one?

Greedy or sampled tokens part ways at a near tie. So each output is noted and then overwritten with the plain model's,
and the run goes on to make the very calls that the plain run made. Of a training run, the losses and the gradients
are compared instead, each at the weights that the model was loaded with.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kernelagent.errors import UsageError
from kernelagent.models.examples import Start
from kernelagent.models.workload.entries import Entries
from kernelagent.models.workload.loading import Loaded
from kernelagent.sandbox.harness.protocol import GRADIENT
from kernelagent.sandbox.harness.values import leaves
from kernelagent.schema.workload import Difference

Calls = list[dict[str, Tensor]]
"""For each call, its floating outputs by name."""
Observe = Callable[[Calls], Calls]
"""Makes a run. It is given the plain model's calls, if those are known."""

BOUND = 1.25
"""Times the plain model's error."""
_WITHOUT_A_TRUTH = 4
"""Times the dtype's epsilon."""
_MOST_ELEMENTS, _MOST_IN_ALL, _MOST_OF_A_GRADIENT = 1 << 23, 1 << 27, 1 << 16
_LOSS_SCALE = 1024


def record(observe: Observe, model: nn.Module, paths: list[str], file: Path) -> None:
    """It leaves the model in higher precision."""
    dtypes = [x.dtype for x in model.parameters() if x.is_floating_point()]
    with ExitStack() as hooks:
        for entry in map(model.get_submodule, paths):
            hooks.enter_context(entry.register_forward_pre_hook(lambda *_: dtypes.extend(_autocasts())))
        plain = observe([])
    if not any(plain):
        raise UsageError("The model gives no floating-point tensor, so there is nothing to compare.")
    usual = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    wide, truth = torch.float32 if usual.itemsize < 4 else torch.float64, plain
    with suppress(RuntimeError, TypeError, ValueError, AssertionError):  # It may not fit, or lack an operator.
        if wide != usual:
            _widen(model, paths, wide)
            truth = observe(plain)
    name = "plain" if truth is plain else str(wide).removeprefix("torch.")
    torch.save({"plain": plain, "truth": truth, "name": name, "epsilon": torch.finfo(usual).eps}, file)


def compare(observe: Observe, file: Path) -> Difference:
    saved = torch.load(file, weights_only=True)
    own = _errors(observe(saved["plain"]), saved["truth"])
    least = _WITHOUT_A_TRUTH * saved["epsilon"] * (saved["name"] == "plain")
    # A loss is one number, whose plain error may by chance be none at all.
    roundings = [torch.finfo(call["loss"].dtype).eps for call in saved["plain"] if "loss" in call]
    for_a_loss = max(1e-6, saved["epsilon"] / 8, *roundings)
    found = []
    for name, plain in _errors(saved["plain"], saved["truth"]).items():
        allowed = max(BOUND * plain, least, for_a_loss * (name == "loss"))
        found.append(Difference(error=min(own[name], 1e30), plain=plain, allowed=allowed, truth=saved["name"]))
    return max(found, key=lambda each: each.error / max(each.allowed, 1e-30))


def outputs_of(loaded: Loaded, entries: Entries, plain: Calls) -> Calls:
    calls: Calls = []

    def note(output: Any) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        found = {name: x for name, x in leaves(output, "output") if isinstance(x, Tensor) and x.is_floating_point()}
        has_room = sum(x.numel() for call in calls for x in call.values()) < _MOST_IN_ALL
        wanted = plain[len(calls)] if len(plain) > max(1, len(calls)) else {}
        calls.append({name: _sample(x) for name, x in found.items() if has_room})
        for name in found.keys() & wanted.keys():
            if found[name].shape == wanted[name].shape:
                found[name].copy_(wanted[name])

    with entries.telling(note):
        loaded.run()
    return calls


def losses_and_gradients(loaded: Loaded, start: Start, _: Calls) -> Calls:
    """Each process has made its own number of runs, so a loss scaler's factor is replaced by one that they share."""
    calls: Calls = [{}]
    backward, scale = torch.autograd.backward, torch.amp.GradScaler.scale

    def note_gradient(name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            sample = _sample(gradient.to_dense(), _MOST_OF_A_GRADIENT).double()
            calls[0][name] = calls[0].get(name, 0) + sample

    def note_loss(loss: Any, *args: Any, **kwargs: Any) -> None:
        calls.extend([{"loss": _sample(loss)}] if isinstance(loss, Tensor) else [])
        backward(loss, *args, **kwargs)

    def scaled(scaler: Any, losses: Any) -> Any:
        return tree_map_only(Tensor, lambda x: x * (_LOSS_SCALE / scaler.get_scale()), scale(scaler, losses))

    with start.again(), ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.autograd, "backward", note_loss))
        stack.enter_context(mock.patch.object(torch.amp.GradScaler, "scale", scaled))
        for name, weight in start.trained.items():
            stack.enter_context(weight.register_hook(partial(note_gradient, f"{GRADIENT}{name}")))
        loaded.run()
    return calls


def _sample(tensor: Tensor, most: int = _MOST_ELEMENTS) -> Tensor:
    step = tensor.numel() // most | 1  # Odd, so that it does not keep to some of the channels.
    return (tensor if step == 1 else tensor.flatten()[::step]).detach().to("cpu", copy=True)


def _errors(calls: Calls, truth: Calls) -> dict[str, float]:
    """For each output, over all the calls. Where the truth is not finite, as a masked logit, nothing is asked.

    The gradients count as one output, since the error of a small one is mostly chance.
    """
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
            total = sums[GRADIENT if name.startswith(GRADIENT) else name]
            total[0] += math.inf if math.isnan(off) else off
            total[1] += float(right[finite].double().square().sum())
    return {name: math.sqrt(off / (size or 1)) for name, (off, size) in sums.items()}


def _widen(model: nn.Module, paths: list[str], dtype: torch.dtype) -> None:
    def cast(_: nn.Module, *call: Any) -> Any:
        for device in ("cpu", "cuda"):  # The end of the workload's own `with` puts it back.
            torch.set_autocast_enabled(device, False)
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, call)

    model.float() if dtype == torch.float32 else model.double()
    for path in paths:
        model.get_submodule(path).register_forward_pre_hook(cast, with_kwargs=True)


def _autocasts() -> list[torch.dtype]:
    return [torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
