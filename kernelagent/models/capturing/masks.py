"""Spells a mask of the kind that was seen: causal, padding, both, or else random.

A kernel may skip what is masked, so the pattern decides its time. The judge checks it on other patterns too.
"""

import torch
from torch import Tensor

from kernelagent.models.capturing.rounding import towards_zero
from kernelagent.models.capturing.spelling import Speller

_CAUSAL = '''def causal_mask(queries, keys, window=None):
    """True for the keys that a query does not see."""
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (behind < 0) | (behind >= (window or keys))'''
_PADDING = '''def padding_mask(*shape, least, most):
    """True at the end of each sequence, for `least` to `most` of its length."""
    batch, length = shape[0] if shape[1:] else 1, shape[-1]
    shares = least + (most - least) * (torch.arange(batch) + 0.5) / batch
    lengths = (length - (shares * length).round()).clamp(min=1)
    return (torch.arange(length) >= lengths.view(-1, *[1] * (len(shape) - 1))).expand(shape)'''
_RANDOM = '''def random_mask(*shape, percent, first):
    """The first column is fixed, so that no row is all masked."""
    mask = torch.randint(100, shape) < percent
    mask[..., 0] = first
    return mask'''


def spell_mask(masks: list[Tensor], shape: list[str], speller: Speller, *, either_way: bool = False) -> str:
    """`masks` are true where something is masked; or, if `either_way`, perhaps where it is not."""
    if len(shape) > 1 and shape[-1] == "1":
        inner = spell_mask([mask[..., 0] for mask in masks], shape[:-1], speller, either_way=either_way)
        return f"({inner})[..., None]"
    if pattern := _pattern(masks, shape, speller):
        return pattern
    if either_way and (pattern := _pattern([~mask for mask in masks], shape, speller)):
        return f"~({pattern})" if "|" in pattern else f"~{pattern}"
    speller.define(_RANDOM)
    percent = min(90, max(10, round(100 * _share(masks), -1)))
    first = either_way and _share([mask[..., :1] for mask in masks]) >= 0.5
    return f"random_mask({', '.join(shape)}, percent={percent:.0f}, first={first})"


def _pattern(masks: list[Tensor], shape: list[str], speller: Speller) -> str | None:
    if not 0 < _share(masks) < 1:
        return None
    if len(shape) < 2 or not _is_causal(masks):
        return _padding(masks, shape, speller)
    speller.define(_CAUSAL)
    queries, keys = shape[-2:]
    window = max(int(_behind(mask).masked_fill(mask, 0).max()) + 1 for mask in masks)
    unseen = [mask.all(-2, keepdim=True) for mask in masks]
    slides = any((~columns & (_behind(mask) >= window)).any() for mask, columns in zip(masks, unseen, strict=True))
    causal = f"causal_mask({queries}, {keys}{f', window={window}' if slides else ''})"
    padding = _padding(unseen, shape, speller) if len(shape) > 2 and _share(unseen) else None
    # Each query still sees itself, since a softmax over nothing is NaN.
    diagonal = "-1" if keys == queries else f"{keys} - ({queries}) - 1"
    return f"{causal} | {padding}.tril({diagonal})" if padding else causal


def _behind(mask: Tensor) -> Tensor:
    """How far each key lies behind each query."""
    queries, keys = mask.shape[-2:]
    rows, columns = (torch.arange(start, keys, device=mask.device, dtype=torch.int32) for start in (keys - queries, 0))
    return rows[:, None] - columns


def _is_causal(masks: list[Tensor]) -> bool:
    return any(mask.shape[-2] > 1 for mask in masks) and all(map(_hides_the_future, masks))


def _hides_the_future(mask: Tensor) -> bool:
    if mask.shape[-2] > mask.shape[-1]:
        return False
    behind = _behind(mask)
    sees_itself = ~mask[..., behind == 0]
    # A matrix whose diagonal is masked is a padded batch. With more dimensions, it may be causal and padded.
    return bool((mask | (behind >= 0)).all() and (sees_itself.all() if mask.dim() == 2 else sees_itself.any()))


def _padding(masks: list[Tensor], shape: list[str], speller: Speller) -> str | None:
    if any(mask.all(-1).any() for mask in masks):
        return None
    for flip, sided in (("", masks), (".flip(-1)", [mask.flip(-1) for mask in masks])):
        if all((mask[..., 1:] >= mask[..., :-1]).all() for mask in sided):
            speller.define(_PADDING)
            shares = torch.cat([mask.sum(-1).flatten().cpu().double() / mask.shape[-1] for mask in masks])
            least, most = (towards_zero(float(share), digits=1) for share in shares.aminmax())
            return f"padding_mask({', '.join(shape)}, least={least:g}, most={most:g}){flip}"
    return None


def _share(masks: list[Tensor]) -> float:
    return sum(int(mask.sum()) for mask in masks) / max(1, sum(mask.numel() for mask in masks))
