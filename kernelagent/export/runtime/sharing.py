"""Lets the candidate use the model's own weights, in place of a second copy."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from kernelagent.export.runtime.inputs import ALIGNMENT
from kernelagent.export.runtime.isolation import outside_inference_mode
from kernelagent.sandbox.harness.values import same_bits


def share_weights(candidate: nn.Module, sources: dict[str, Tensor]) -> list[Tensor]:
    """Points each of a loaded candidate's weights at the source that it equals. Returns views of what is now shared.

    The views count their changes apart from the model's, so the model does not seem changed when they are written to.
    """
    shared = []
    # In train mode buffers are written to.
    buffers = [] if candidate.training else candidate.named_buffers()
    for name, own in itertools.chain(candidate.named_parameters(), buffers):
        namesake = [sources[name]] if name in sources else []
        # A buffer of another name may be a workspace, which only happens to hold zeros as a bias does.
        others = sources.values() if isinstance(own, nn.Parameter) else []
        source = next((each for each in [*namesake, *others] if _can_stand_for(each, own)), None)
        if source is not None:
            place = source.untyped_storage(), source.storage_offset(), source.shape, source.stride()
            own.set_(*place)
            shared.append(own.new_empty(0).set_(*place))
    return shared


def _can_stand_for(source: Tensor, own: Tensor) -> bool:
    if not (type(source) is Tensor and source.layout == own.layout == torch.strided):
        return False
    return (
        (source.shape, source.stride(), source.dtype, source.device) == (own.shape, own.stride(), own.dtype, own.device)
        and source.data_ptr() % ALIGNMENT == 0
        # Otherwise it is a part of something larger, as an RNN's weights are.
        and own.untyped_storage().nbytes() == own.nbytes
        and same_bits(source, own.detach())
    )


def is_left_alone(shared: list[Tensor], call: Callable[[], object]) -> bool:
    """A candidate may fold one weight into another on its first call. If it does, that is undone."""
    saved = [tensor.clone() for tensor in shared]
    try:
        call()
    finally:
        changed = [pair for pair in zip(shared, saved, strict=True) if not same_bits(*pair)]
        with outside_inference_mode():
            for tensor, before in changed:
                tensor.copy_(before)
    return not changed
