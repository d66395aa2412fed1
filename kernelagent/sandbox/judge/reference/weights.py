"""Which weights is a candidate checked under? Never the initial ones, which a kernel could ignore and still pass."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from kernelagent.sandbox.harness.weights import gather

_SMALL, _VISIBLE = 0.05, 0.2
_GAIN = 2


def fixed_parameters(one: nn.Module, other: nn.Module) -> set[str]:
    """The trainable ones that start the same under two seeds, such as an identity matrix."""
    others = dict(other.named_parameters())
    return {
        name
        for name, weight in one.named_parameters()
        if weight.requires_grad and weight.is_floating_point() and torch.equal(weight, others.get(name, weight + 1))
    }


def drawn_attributes(one: nn.Module, other: nn.Module) -> list[str]:
    """The tensors outside the `state_dict` that differ under two seeds, so that a candidate cannot make its own."""
    others = gather(other)[1]
    return [name for name, tensor in gather(one)[1].items() if not torch.equal(tensor, others.get(name, tensor))]


def randomise(model: nn.Module, fixed: set[str]) -> list[str]:
    """Changes the weights that start at a constant or are `fixed`, and returns their names."""
    changed = []
    for name, tensor in gather(model)[0].items():
        if not tensor.is_floating_point() or tensor.numel() == 0 or tensor.itemsize == 1:
            continue
        low, high = map(float, torch.aminmax(tensor))
        if max(-low, high) == float("inf") or (low != high and name not in fixed):
            continue
        tensor.copy_(_near(tensor, low, trainable=name in fixed) if low == high else _noisy(tensor))
        changed.append(name)
    return changed


def settle_statistics(model: nn.Module, forward: Callable[[], object]) -> None:
    """Sets batch norms' running statistics near the real ones. With random ones, a deep network's signal dies out."""
    norms = batch_norms(model)
    momenta = [norm.momentum for norm in norms]
    try:
        for norm in norms:
            norm.train().momentum = 1.0
        forward()
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.eval().momentum = momentum
    for norm in norms:
        assert norm.running_var is not None
        # Only near, or the batch's own statistics would pass for them.
        norm.running_var.mul_(1 + 0.2 * torch.rand_like(norm.running_var))


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    """Those that use running statistics."""
    found = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
    return [norm for norm in found if norm.track_running_stats and not norm.training]


def _near(tensor: Tensor, constant: float, *, trainable: bool) -> Tensor:
    """The sign stays, for variances. A tiny layer scale grows, or it would hide the whole branch that it scales."""
    if constant == 0:
        # A wide matrix, such as a router's, would saturate the softmax after it, and hide all but the first choice.
        return torch.randn_like(tensor) * min(_VISIBLE, _GAIN / tensor.shape[1] ** 0.5 if tensor.dim() == 2 else 1)
    if trainable and abs(constant) < _SMALL:
        constant = _VISIBLE if constant > 0 else -_VISIBLE
    return constant * (0.5 + torch.rand_like(tensor))


def _noisy(tensor: Tensor) -> Tensor:
    size = tensor.float().square().mean().sqrt()
    return torch.where(
        tensor == 0, _VISIBLE * size * torch.randn_like(tensor), tensor * (0.9 + 0.2 * torch.rand_like(tensor))
    )
