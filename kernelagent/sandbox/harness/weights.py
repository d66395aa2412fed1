"""Carries the reference's state into a candidate. Exports embed this text, so it imports nothing of ours."""

import torch
from torch import Tensor, nn

State = tuple[dict[str, Tensor], dict[str, Tensor]]


def gather(model: nn.Module) -> State:
    """The model's `state_dict`, and the tensors that it leaves out: non-persistent buffers and plain attributes."""
    stored = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    loose = dict(model.named_buffers(remove_duplicate=False))
    for prefix, module in model.named_modules():
        attributes = {name: v for name, v in vars(module).items() if name not in ("_parameters", "_buffers")}
        for name, value in list(attributes.items()):
            items = value.items() if type(value) is dict else enumerate(value) if type(value) in (list, tuple) else []
            attributes |= {f"{name}[{key!r}]": item for key, item in items if isinstance(item, Tensor)}
        loose |= {f"{prefix}.{name}".lstrip("."): v for name, v in attributes.items() if isinstance(v, Tensor)}
    return stored, {name: value.detach() for name, value in loose.items() if name not in stored}


def sources(model: nn.Module, state: State) -> dict[str, str]:
    """For the model's tensors, the names of those in `state`: by name, and what is left by order and shape.

    Loose tensors go by name alone, or one could land in a workspace or a constant of the candidate's.
    """
    stored, loose = state
    own_stored, own_loose = gather(model)
    own = own_stored | own_loose
    source = {name: name for name, value in (stored | loose).items() if name in own and _fits(value, own[name])}
    for name, value in stored.items():
        free = (other for other, place in own_stored.items() if other not in source and _fits(value, place))
        if name not in source.values() and (other := next(free, None)):
            source[other] = name
    return source


def load_weights(model: nn.Module, state: State) -> list[str]:
    """Returns the names of the tensors that found no place."""
    (stored, loose), (own_stored, own_loose) = state, gather(model)
    own, source = own_stored | own_loose, sources(model, state)
    values = {place: (stored | loose)[name].reshape(own[place].shape) for place, name in source.items()}
    with torch.no_grad():
        for name in values.keys() & own_loose.keys():
            # An expanded tensor cannot be written to, and one that is already right need not be.
            if not torch.equal(own[name], values[name].to(own[name])):
                own[name].copy_(values[name])
    # Through load_state_dict, so that the candidate's own hooks run.
    model.load_state_dict({name: value for name, value in values.items() if name in own_stored}, strict=False)
    return [name for name in stored | loose if name not in source.values()]


def _fits(value: Tensor, place: Tensor) -> bool:
    same_kind = value.is_floating_point() == place.is_floating_point()
    return same_kind and [n for n in value.shape if n != 1] == [n for n in place.shape if n != 1]
