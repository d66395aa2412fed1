"""Runs the workload once, with no kernel and no confinement, to see what it does and what it needs."""

import os
import resource
import sys
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import nn

from kernelagent.errors import UsageError
from kernelagent.models.workload.loading import Loaded, explain
from kernelagent.models.workload.messages import Failure, FirstRun, Workload
from kernelagent.models.workload.needs import Needs
from kernelagent.models.workload.settings import settings_for
from kernelagent.sandbox.harness.values import leaves
from kernelagent.sandbox.isolation.processes.channel import Channel


def first_run(order: FirstRun) -> Workload:
    os.chdir(order.folder)
    sys.path.insert(0, str(order.file.parent))
    needs, loaded = Needs(), Loaded(order.file)
    model, paths = loaded.model, {module: path for path, module in loaded.model.named_modules()}
    called: dict[nn.Module, None] = {}
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(lambda m, _: called.setdefault(m)))
        generate = _spy(stack, model, "generate") if hasattr(model, "generation_config") else None
        backward = _spy(stack, torch.autograd, "backward")
        result = loaded.run()
    if all(leaf is None for _, leaf in leaves(result, "")):
        raise UsageError("run(model) returns nothing to compare. Return what the model gives, such as its output.")
    ran = [paths[module] for module in called if module in paths]
    entries = [
        path
        for path in ran
        if not any(path != other and f"{path}.".startswith(f"{other}.".lstrip(".")) for other in ran)
    ]
    if not entries:
        raise UsageError(
            "run(model) calls neither the model nor a submodule of it. Write model(x), not model.forward(x)."
        )
    if not backward.called and (forgotten := next(filter(_differs_in_train_mode, called), None)):
        raise UsageError(
            f"The model's {type(forgotten).__name__} is in train mode, but run(model) takes no backward pass. "
            "Call model.eval() in get_model."
        )
    devices = {tensor.device.type for tensor in (*model.parameters(), *model.buffers())}
    if odd := devices - {"cpu", "cuda"}:
        raise UsageError(f"The model has weights on the device {odd.pop()}. Load it whole onto one GPU, or the CPU.")
    on_gpu = "cuda" in devices or (not devices and torch.cuda.is_initialized())
    return Workload(
        **dict(order),
        kind="cuda" if on_gpu else "cpu",
        files=needs.files(),
        listed=needs.listed(),
        variables=needs.variables(),
        entries=entries,
        trains=backward.called,
        peak_bytes=torch.cuda.max_memory_reserved()
        if on_gpu
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
        settings=settings_for(model, entries, order.level, on_gpu=on_gpu, generates=bool(generate and generate.called)),
    )


def _differs_in_train_mode(module: nn.Module) -> bool:
    drops = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
    return module.training and (drops or bool(getattr(module, "track_running_stats", False)))


def _spy(stack: ExitStack, owner: Any, name: str) -> mock.Mock:
    return stack.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name, None), create=True))


if __name__ == "__main__":
    channel = Channel.from_fd(int(sys.argv[1]))
    order = channel.receive(FirstRun)
    try:
        channel.send(first_run(order))
    except BaseException as error:  # noqa: BLE001 - the user's code may raise anything, SystemExit too
        channel.send(Failure(message=explain(error, order.file)))
    os._exit(0)
