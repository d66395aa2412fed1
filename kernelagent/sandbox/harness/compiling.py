"""The reference as a baseline's method compiles it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from kernelagent.sandbox.harness.graphs import Model
from kernelagent.schema.baselines import Method


def compiled(model: Model, method: Method, *, dynamic: bool | None = False) -> Model:
    """Its first call at each size belongs inside `first_call`."""
    if not method.compile_mode:
        return model
    if not method.frozen:
        return torch.compile(model, dynamic=dynamic, mode=method.compile_mode)
    from torch._inductor import list_mode_options

    return torch.compile(model, dynamic=dynamic, options=list_mode_options(method.compile_mode) | {"freezing": True})


def first_call(method: Method) -> AbstractContextManager[Any]:
    """Dynamo makes constants of the weights only if freezing is on while it traces."""
    if not method.frozen:
        return nullcontext()
    from torch._inductor import config

    return config.patch(freezing=True)  # type: ignore[no-any-return]
