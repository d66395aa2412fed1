"""Callers depend on the strides of the reference's outputs, so an output with others has to be copied."""

from torch import Tensor


def same_strides(shape: list[int], these: list[int], those: list[int]) -> bool:
    """The stride of an axis with one element is never used."""
    return these == those or all(size <= 1 or a == b for size, a, b in zip(shape, these, those, strict=True))


def has_strides(tensor: Tensor, strides: list[int]) -> bool:
    """True as well for a tensor of another rank, which no copy would help."""
    return tensor.dim() != len(strides) or same_strides(list(tensor.shape), list(tensor.stride()), strides)


def restrided(tensor: Tensor, strides: list[int]) -> Tensor:
    """The tensor itself, if it has them."""
    if has_strides(tensor, strides):
        return tensor
    # An expanded axis can be written only once.
    once = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result = tensor.new_empty_strided(tensor.shape, strides)
    result[once].copy_(tensor[once])
    return result
