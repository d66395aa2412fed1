"""Makes a candidate's model the way that its user would."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kernelagent.sandbox.harness.modules import OnDevice, cast_model, seed_all
from kernelagent.schema.settings import JudgeSettings

_RANDOM_FILLS = {"uniform_", "normal_", "kaiming_uniform_"}


class NoModel(Exception):
    pass


def make_model(
    module: ModuleType, arguments: Callable[[], list[Any]], device: torch.device, settings: JudgeSettings
) -> nn.Module:
    """On the CPU and then moved, so that a tensor that it forgot to register is left behind here as well."""
    if not callable(model_class := getattr(module, "ModelNew", None)):
        raise NoModel("The file defines no class ModelNew.")
    values = arguments()
    seed_all(1)
    with _SkipLargeFills(), OnDevice(device):
        model = model_class(*values)
    if not isinstance(model, nn.Module):
        raise NoModel("ModelNew is not a torch.nn.Module.")
    model.to(device)
    cast_model(model, settings.dtype)
    model.train(settings.mode == "train")
    return model


class _SkipLargeFills(TorchFunctionMode):
    """Drawing large weights on the CPU takes seconds, and the reference's replace them at once."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if (
            getattr(func, "__name__", "") in _RANDOM_FILLS
            and isinstance(target, nn.Parameter)
            and target.numel() > 2**20
            and target.is_cpu
            and target.is_contiguous()
        ):
            # NumPy's zeros are pages that nothing has touched yet.
            zeros = torch.from_numpy(numpy.zeros(target.nbytes, numpy.uint8))
            target.data = zeros.view(target.dtype).view(target.shape)
            return target
        return func(*args, **kwargs)
