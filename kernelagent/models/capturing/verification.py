"""Runs the text of a task, to see that it makes the user's module again, and inputs like those that were seen."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kernelagent.errors import UsageError
from kernelagent.models.capturing.likeness import Likeness, weights
from kernelagent.models.capturing.recording import Seen
from kernelagent.sandbox.harness.values import leaves

_NAME = "kernelagent_captured"
_ADVICE = "Pass its constructor's arguments as `init`. If it was changed after it was made, give that change a class."
_log = logging.getLogger("kernelagent")


def build(source: str, device: torch.device) -> nn.Module:
    """The task's model. Memory that its constructor leaves unwritten is NaN."""
    with _loaded(source) as task, _MarkUnwritten():
        return _model(task, device)


@contextmanager
def model_of(source: str, device: torch.device) -> Iterator[nn.Module]:
    with _loaded(source) as task:
        yield _model(task, device)


def verify(source: str, module: nn.Module, calls: list[tuple[dict[str, int], Seen]], device: torch.device) -> None:
    with _loaded(source) as task:
        built = _model(task, device)
        _require_same_module(built, module)
        for size, seen in calls:
            _require_same_output(built, module, seen)
            with torch.device("meta"):
                _compare_inputs(
                    seen._replace(arguments=dict(zip(seen.arguments, task.get_inputs(**size), strict=True))), seen
                )
        if _may_draw(calls[0][1], device):
            with device:
                drawn = task.get_inputs(**calls[0][0])
            _try_drawn(built, drawn)
    _warn_of_zeros([seen for _, seen in calls])


def stays_finite(source: str, call: tuple[dict[str, int], Seen], device: torch.device) -> bool:
    """Are the outputs that were finite on the user's inputs known to be so on those that the task draws?"""
    size, seen = call
    if not _may_draw(seen, device):
        return False
    with _loaded(source) as task:
        built = _model(task, device)
        with device:
            drawn = task.get_inputs(**size)
        wanted = _finite(built.forward(*seen.copy().arguments.values()))
        try:
            return wanted <= _finite(built.forward(*drawn))
        except Exception:  # noqa: BLE001 - the user's module
            return False


def _finite(output: Any) -> set[str]:
    return {name for name, leaf in leaves(output, "output") if isinstance(leaf, Tensor) and leaf.isfinite().all()}


def _may_draw(seen: Seen, device: torch.device) -> bool:
    """On a GPU, an index out of range would leave the user's process unable to use it."""
    return device.type == "cpu" or all(t.is_floating_point() or t.dtype == torch.bool for t in seen.call().tensors)


@contextmanager
def _loaded(source: str) -> Iterator[ModuleType]:
    task = sys.modules[_NAME] = ModuleType(_NAME)
    try:
        exec(compile(source, "<task>", "exec", dont_inherit=True), vars(task))
        yield task
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The task that was written for it fails with {type(error).__name__}: {error}") from error
    finally:
        del sys.modules[_NAME]


def _model(task: ModuleType, device: torch.device) -> nn.Module:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)  # As in the sandbox.
    try:
        try:
            with device:
                model: nn.Module = task.Model(*task.get_init_inputs())
        except (RuntimeError, TypeError):  # It goes through NumPy.
            model = task.Model(*task.get_init_inputs())
    finally:
        torch.set_default_dtype(before)
    return model.to(device).eval()


def _require_same_module(built: nn.Module, module: nn.Module) -> None:
    own, wanted = weights(built), weights(module)
    differences = Likeness(module).differences(built) or [
        f"{name} is {own[name].dtype}, not {each.dtype}"
        for name, each in wanted.items()
        if own[name].dtype != each.dtype
    ]
    if differences:
        raise UsageError(f"Built anew, it differs: {differences[0]}. {_ADVICE}")
    built.load_state_dict(module.state_dict())


def alike(source: str, call: Seen, device: torch.device, modules: list[nn.Module]) -> list[nn.Module]:
    """Those of the modules that the task stands for as well, as one layer's does for the others."""
    found = []
    with _loaded(source) as task, call.conditions(device):
        built, wrap = _model(task, device), getattr(task, "StaticCacheLayer", getattr(task, "DynamicCacheLayer", None))
        for module in modules:
            built.load_state_dict(module.state_dict())
            with suppress(UsageError):
                _require_same_output(built, module, call._replace(result=None), wrap)
                found.append(module)
    return found


def _require_same_output(built: nn.Module, module: nn.Module, seen: Seen, wrap: Any = None) -> None:
    """Buffers outside the `state_dict` are the task's own, so this also tries the arguments that only they show."""
    wanted, given = seen.result or _output_of(module, seen.copy(), wrap, built), seen.copy()
    output = built.train(module.training).forward(*given.arguments.values())
    got = dict(leaves((output, given.arguments[seen.cache]) if seen.has_static_cache else output, "output"))
    for name, value in wanted.items():
        if not isinstance(value, Tensor | int | float | str | None):
            raise UsageError(f"Its {name} is a {type(value).__name__}. Capture a submodule that returns tensors.")
        if not _close(got.get(name), value):
            raise UsageError(f"Built anew and given the same weights, its {name} differs. {_ADVICE}")


def _output_of(module: nn.Module, seen: Seen, wrap: Any, built: nn.Module) -> dict[str, Any]:
    """The buffers that the call writes to, such as a cache, are put back, and `built` is given the same."""
    layer = wrap(seen.arguments[seen.cache]) if seen.cache else None
    call = seen._replace(arguments=seen.arguments | ({seen.cache: layer} if layer else {})).call()
    before = {name: (x.clone(), 0 if x.is_inference() else x._version) for name, x in module.named_buffers()}
    with torch.random.fork_rng([tensor.device for tensor in call.tensors if tensor.is_cuda][:1]):
        output = module.forward(*call.args, **call.kwargs)
    for name, buffer in module.named_buffers():
        if name in before and not buffer.is_inference() and buffer._version > before[name][1]:
            built.get_buffer(name).copy_(buffer.copy_(before[name][0]))
    return dict(leaves((output, layer.tensors) if layer else output, "output"))


def _close(got: Any, wanted: Any) -> bool:
    if not isinstance(wanted, Tensor):
        return bool(got == wanted)
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(got, wanted)
    # With room for atomics, and for weights in another layout.
    allowed, wide = max(1e-5, torch.finfo(wanted.dtype).eps), torch.promote_types(wanted.dtype, torch.float32)
    got, wanted = (tensor.to(wide).nan_to_num(1, 2, 3) for tensor in (got, wanted))
    return bool((got - wanted).norm() <= allowed * wanted.norm())


def _compare_inputs(drawn: Seen, seen: Seen) -> None:
    for (name, wanted), got in zip(seen.leaves.items(), drawn.leaves.values(), strict=True):
        if not isinstance(wanted, Tensor):
            continue
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise UsageError(f"Its argument {name} cannot be drawn as a {wanted.dtype} of shape {list(wanted.shape)}.")
        if any(a != b for size, a, b in zip(got.shape, got.stride(), wanted.stride(), strict=True) if size > 1):
            _log.warning(
                "%s had strides %s, and get_inputs gives %s. An export serves only the latter, so edit the task.",
                name,
                wanted.stride(),
                got.stride(),
            )


def _try_drawn(built: nn.Module, drawn: list[Any]) -> None:
    try:
        built.forward(*drawn)
    except Exception as error:  # noqa: BLE001 - the user's module
        _log.warning("The module needs more structure in its inputs than get_inputs draws, so edit that: %r", error)


def _warn_of_zeros(calls: list[Seen]) -> None:
    for name, leaf in calls[0].leaves.items():
        whole = isinstance(leaf, Tensor) and not (leaf.is_floating_point() or leaf.dtype == torch.bool)
        if whole and name != f"{calls[0].cache}['length']" and not any(seen.leaves[name].any() for seen in calls):
            _log.warning("%s was all zeros, and is timed so. If it can be more, edit get_inputs.", name)


class _MarkUnwritten(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like) and result.is_floating_point():
            result.detach().fill_(torch.nan)
        return result
