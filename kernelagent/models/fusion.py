"""Finds the submodules that run only while they are watched, since a hook turns PyTorch's fused path off."""

import logging
from collections.abc import Iterable

from torch import nn

from kernelagent.models.examples import Examples

_log = logging.getLogger("kernelagent")


def warn_of_bypassed(examples: Examples, watched: Iterable[nn.Module]) -> None:
    """`watched` ran on the examples, with hooks."""
    model = examples.model
    layers = [module for module in model.modules() if isinstance(module, nn.TransformerEncoderLayer)]
    inner = {each for layer in layers for child in layer.children() for each in child.modules()}.intersection(watched)
    if not inner:
        return
    # A layer looks only for hooks on its own modules, and so not for this one.
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: inner.discard(module)):
        examples.run()
    if paths := [path for path, module in model.named_modules() if module in inner]:
        _log.warning(
            "In real inference %s never runs, so patching it would change nothing: TransformerEncoderLayer takes "
            "PyTorch's fused path, which was off while the model was watched. Capture the whole layer, or serve the "
            "model after torch.backends.mha.set_fastpath_enabled(False).",
            paths[0] + (f" (like {len(paths) - 1} other submodules)" if paths[1:] else ""),
        )
