"""Spells a random tensor like those that were seen: their layout, dtype, scale and masks, but none of their values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kernelagent.models.capturing.dimensions import Dimensions
from kernelagent.models.capturing.layout import Layout
from kernelagent.models.capturing.masks import spell_mask
from kernelagent.models.capturing.rounding import towards_zero
from kernelagent.models.capturing.scales import sample_of, spell_floats, spell_with_means, times
from kernelagent.models.capturing.sentinels import Sentinel, among_floats, among_integers
from kernelagent.models.capturing.spelling import Speller

_MOST_LABELS = 16


@dataclass(frozen=True)
class Draws:
    dimensions: Dimensions
    speller: Speller
    declared: set[int]
    """The integers that the module says it ignores."""
    masks_scores: bool = True
    """Whether a mask is kept where it lies over other floats than zeros."""

    def spell(self, tensors: list[Tensor]) -> str:
        """`tensors` are one input in each call."""
        layout = Layout(tensors, self.dimensions)
        return layout.arranged(*self._values([layout.unexpanded(tensor) for tensor in tensors], layout))

    def _values(self, tensors: list[Tensor], layout: Layout) -> tuple[str, str]:
        """The draw, and the in-place changes to it."""
        dtype, shape = tensors[0].dtype, ", ".join(layout.drawn) or "()"
        typed = shape if dtype == torch.float32 else f"{shape}, dtype={dtype}"
        if dtype.is_complex:
            size = float(sample_of(tensors, torch.complex64).abs().square().mean().sqrt())
            return f"torch.randn({typed}){times(size)}", ""
        sample = sample_of(tensors)
        if dtype.is_floating_point and dtype.itemsize == 1:
            return f"({spell_floats(sample, shape)}).to({dtype})", ""
        if not layout.shape:
            whole = "torch.rand(()) < 0.5" if dtype == torch.bool else None
            return spell_floats(sample, typed) if dtype.is_floating_point else whole or self._integers(tensors, []), ""
        if dtype == torch.bool or (sample.any() and all(((each == 0) | (each == 1)).all() for each in tensors)):
            mask = spell_mask([each != 0 for each in tensors], layout.shape, self.speller, either_way=True)
            return f"torch.zeros({typed})", f".masked_fill_({mask}, {dtype == torch.bool or 1})"
        if dtype.is_floating_point and not _are_labels(tensors, sample):
            return self._floats(tensors, typed, layout)
        sentinels = among_integers(tensors, self.declared)
        rest = [each[~mask] for each, mask in zip(tensors, _anywhere(tensors, sentinels), strict=True)]
        return self._integers(rest, layout.drawn), self._filled(sentinels, layout)

    def _floats(self, tensors: list[Tensor], arguments: str, layout: Layout) -> tuple[str, str]:
        sentinels = among_floats(tensors)
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        masks = _anywhere(tensors, sentinels)
        rest = [each.to(wide).masked_fill(mask, torch.nan) for each, mask in zip(tensors, masks, strict=True)]
        if sentinels and not sample_of(rest).any():
            return f"torch.zeros({arguments})", self._filled(sentinels, layout)
        drawn, means = spell_with_means(rest, arguments, layout.shape)
        return drawn, means + self._filled(sentinels if self.masks_scores else [], layout)

    def _filled(self, sentinels: list[Sentinel], layout: Layout) -> str:
        return "".join(
            f".masked_fill_({spell_mask(masks, layout.shape, self.speller)}, {code})" for code, masks in sentinels
        )

    def _integers(self, tensors: list[Tensor], sizes: list[str]) -> str:
        filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
        # From 1 if there was no 0, which a length or a divisor may not be.
        low, highs = min(1, *(int(each.min()) for each in filled)), [int(each.max()) for each in filled]
        bound = str(max(_coarse(max(highs) + 1), _coarse(low) + 1))
        for name, series in self.dimensions.keywords.items():  # Positions and lengths go with a size.
            if all(size // 2 <= high <= size for high, size in zip(highs, series, strict=True)):
                bound = f"{name} + 1" if any(map(int.__eq__, highs, series)) else name
        shape = f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"
        dtype = "" if tensors[0].dtype == torch.int64 else f", dtype={tensors[0].dtype}"
        # Offsets have to rise. Positions need not.
        rising = len(sizes) == 1 and all(len(each) > 2 and bool((each[1:] >= each[:-1]).all()) for each in tensors)
        return f"torch.randint({_coarse(low)}, {bound}, {shape}{dtype}){'.sort().values' if rising else ''}"


def _are_labels(tensors: list[Tensor], sample: Tensor) -> bool:
    """Floats that are a few small whole numbers, perhaps with one such as -100 among them."""
    values = sample.unique()
    few = (
        1 < len(values) <= min(_MOST_LABELS, len(sample) // 2) and values.abs().min() <= 1 and values.abs().max() < 1e3
    )
    return bool(few) and all(each.isfinite().all() and torch.equal(each, each.round()) for each in tensors)


def _anywhere(tensors: list[Tensor], sentinels: list[Sentinel]) -> list[Tensor]:
    masks = [torch.zeros_like(tensor, dtype=torch.bool) for tensor in tensors]
    for sentinel in sentinels:
        masks = [mask | own for mask, own in zip(masks, sentinel.masks, strict=True)]
    return masks


def _coarse(end: int) -> int:
    """The largest token or id is one of the user's values."""
    return end if abs(end).bit_count() == 1 and abs(end) < 1 << 63 else int(towards_zero(end))
