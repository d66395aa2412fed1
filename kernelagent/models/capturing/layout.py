"""Spells the shape and the strides of the tensors that were seen."""

from torch import Tensor

from kernelagent.models.capturing.dimensions import Dimensions


class Layout:
    """Any view is drawn in the order of its memory, then sliced, permuted and expanded."""

    def __init__(self, tensors: list[Tensor], dimensions: Dimensions) -> None:
        self._tensors, self._dimensions = tensors, dimensions
        # The stride of a dimension of size 1 says nothing.
        self._clearest = clearest = min(tensors, key=lambda tensor: list(tensor.shape).count(1))
        self._sizes = [dimensions.spell(series) for series in zip(*(each.shape for each in tensors), strict=True)]
        self._expanded = [dim for dim, size in enumerate(clearest.shape) if size > 1 and clearest.stride(dim) == 0]
        self._real = [dim for dim, size in enumerate(clearest.shape) if size > 1 and dim not in self._expanded]
        by_stride = iter(sorted(self._real, key=clearest.stride().__getitem__, reverse=True))
        self._order = [next(by_stride) if dim in self._real else dim for dim in range(clearest.dim())]
        self._real = [dim for dim in self._order if dim in self._real]
        self._step = clearest.stride(self._real[-1]) if self._real else 1
        self.drawn = ["1" if dim in self._expanded else self._extent(dim) for dim in self._order]
        self.drawn += [str(self._step)] if self._step > 1 else []
        self.shape = ["1" if dim in self._expanded else size for dim, size in enumerate(self._sizes)]
        """Once it is arranged, and before it is expanded."""

    def unexpanded(self, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(1 if dim in self._expanded else None) for dim in range(tensor.dim()))]

    def arranged(self, drawn: str, changes: str = "") -> str:
        """`changes` are calls of in-place methods, which see it in its `shape` and keep its strides."""
        pairs = zip(self._order, self.drawn, strict=False)
        cuts = [
            ":" if dim in self._expanded or extent == self._sizes[dim] else f":{self._sizes[dim]}"
            for dim, extent in pairs
        ]
        cuts += ["0"] if self._step > 1 else []
        views = f"[{', '.join(cuts)}]" if set(cuts) - {":"} else ""
        if self._order != sorted(self._order):
            views += f".permute({', '.join(str(self._order.index(dim)) for dim in sorted(self._order))})"
        views += changes
        if self._expanded:
            views += f".expand({', '.join(self._sizes)})"
        return f"({drawn}){views}" if views and not drawn.endswith(")") else drawn + views

    def _extent(self, dim: int) -> str:
        """Its size in the tensor that it was sliced from."""
        if dim not in self._real[1:]:
            return self._sizes[dim]
        outer = self._real[self._real.index(dim) - 1]
        telling = [each for each in self._tensors if each.shape[outer] > 1 and each.shape[dim] > 1 and each.stride(dim)]
        spare = {each.stride(outer) // each.stride(dim) - each.shape[dim] for each in telling}
        extents = {each.stride(outer) // each.stride(dim) for each in telling}
        if min(spare) <= 0:
            return self._sizes[dim]
        if len(extents) == 1 and min(extents) >= max(each.shape[dim] for each in self._tensors):
            return str(min(extents))
        return f"{self._sizes[dim]} + {min(spare)}"
