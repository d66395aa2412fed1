"""Does the reference take these inputs? Found out before each operator runs, so that no device assert is met."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelagent.sandbox.harness.dispatching import EagerMode
from kernelagent.sandbox.judge.comparison import is_exact, is_finite
from kernelagent.sandbox.judge.refusal import Unfit

_INDICES = ("index", "indices", "target", "offsets", "repeats", "lengths")
"""What PyTorch's operators call the integer arguments that they don't take every value of."""
_PRODUCTS = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "_grouped_mm", "_scaled_mm", "convolution", "_convolution"], (0, 1)),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"], (1, 2)),
    **dict.fromkeys(["_cudnn_rnn", "mkldnn_rnn_layer", "_transformer_encoder_layer_fwd"], (0,)),
    **dict.fromkeys(["_trilinear", "_native_multi_head_attention"], (0, 1, 2)),
}


class Guard(EagerMode):
    """Raises where an operator would assert on a GPU, or read out of bounds there without a word."""

    supports_higher_order_operators = True

    def __init__(self, *, ordered_writes: bool = False, finite_products: bool = False) -> None:
        """`ordered_writes` also refuses two writes to one place, and `finite_products` a matmul of an infinity."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._ordered_writes, self._finite_products = ordered_writes, finite_products
        self.constants: list[int] = []
        """The numbers that integer tensors were compared with, and those that operators were told to ignore."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload):
            name, given = operator_name(func), arguments_of(func, args, kwargs)
            self._note_constants(name, given)
            _require_values(name, given)
            # A backward pass has the indices of its forward pass.
            if any(_holds_integers(given.get(key)) for key in _INDICES) and not name.endswith("backward"):
                _run_on_cpu(func, name, args, kwargs)
                if self._ordered_writes and _writes_twice(name, given):
                    raise Unfit("the reference's result would depend on the order of its writes")
            if self._finite_products and not all(is_finite(args[place]) for place in factors_of(name)):
                raise Unfit("a matmul or a convolution would multiply an infinity")
            result = func(*args, **kwargs)
            _require_defined(name, args, result)
            return result
        return func(*args, **kwargs)

    def _note_constants(self, name: str, given: dict[str, Any]) -> None:
        numbers = [given.get("ignore_index"), given.get("padding_idx")]
        if name in ("eq", "ne", "lt", "le", "gt", "ge", "clamp") and _holds_integers(given["self"]):
            numbers += [given.get("other"), given.get("min"), given.get("max")]
        self.constants += [number for number in numbers if type(number) is int and number not in self.constants]


def operator_name(func: Any) -> str:
    """The same for its in-place form."""
    return str(func.__name__.partition(".")[0].removesuffix("_"))


def arguments_of(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = func._schema.arguments
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | {each.name: value for each, value in zip(parameters, args, strict=False)} | kwargs


def factors_of(name: str) -> tuple[int, ...]:
    """The places of the arguments that this operator multiplies, if it is a matmul, a convolution or attention."""
    return (0, 1, 2) if name.startswith("_scaled_dot_product") else _PRODUCTS.get(name, ())


def _holds_integers(value: Any) -> bool:
    return any(isinstance(t, Tensor) and is_exact(t.dtype) and t.dtype != torch.bool for t in tree_leaves(value))


def _run_on_cpu(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """There a bad index raises. Floats have no say in that, so they are neither copied nor filled."""

    def stand_in(tensor: Tensor) -> Tensor:
        if is_exact(tensor.dtype):
            return tensor.to("cpu", copy=True)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    if name == "embedding":
        args = (args[0][:, :1], *args[1:])
    func(*tree_map_only(Tensor, stand_in, args), **tree_map_only(Tensor, stand_in, kwargs))


def _require_values(name: str, given: dict[str, Any]) -> None:
    """What a run on the CPU would not show."""
    fine: Any = True
    if name == "binary_cross_entropy":
        fine = all(low >= 0 and high <= 1 for low, high in (given["self"].aminmax(), given["target"].aminmax()))
    elif name == "_assert_async":
        fine = given["self"]
    elif name == "masked_scatter":
        fine = given["mask"].expand_as(given["self"]).sum() <= given["source"].numel()
    elif name in ("floor_divide", "remainder", "fmod") or given.get("rounding_mode"):
        fine = not _holds_integers(given["other"]) or given["other"].all()
    elif name == "_ctc_loss":
        targets = given["targets"]
        fine = ((targets >= 0) & (targets < given["log_probs"].shape[-1]) & (targets != given["blank"])).all()
    elif isinstance(offsets := given.get("offsets", given.get("offs")), Tensor):
        fine = (offsets.diff() >= 0).all() and (offsets >= 0).all()
    if not fine:
        raise Unfit(f"the reference's {name} does not take such values")


def _require_defined(name: str, args: Any, result: Any) -> None:
    """An output of integers is always finite, so it does not show that a NaN went into it."""
    last = result[-1] if isinstance(result, tuple) else result
    chooses = name in ("_to_copy", "argmax", "argmin", "max", "min", "topk", "sort", "lt", "le", "gt", "ge")
    if not (chooses and is_exact(last.dtype) and args[0].is_floating_point() and args[0].numel()):
        return
    if args[0].max().isnan() or (name == "_to_copy" and last.dtype != torch.bool and not is_finite(args[0])):
        raise Unfit("the reference makes integers of values that are not finite")


def _writes_twice(name: str, given: dict[str, Any]) -> bool:
    if name == "index_copy":
        return _repeats(given["index"].flatten(), 0)
    if name == "scatter" and "src" in given and not given.get("reduce"):
        return _repeats(given["index"], given["dim"])
    if name == "put" and not given["accumulate"]:
        return _repeats(given["index"].flatten() % given["self"].numel(), 0)
    if name in ("index_put", "_index_put_impl") and not given["accumulate"] and given["values"].numel() > 1:
        return _repeats(_places(given["self"], given["indices"]), 0)
    return name.startswith("max_unpool") and _repeats(given["indices"].flatten(-len(given["output_size"])), -1)


def _places(tensor: Tensor, indices: list[Tensor | None]) -> Tensor:
    """One number for each place that advanced indices name."""
    axes: list[Tensor | None] = []
    for index in indices:
        axes += index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]
    places = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for index, length in zip(axes, tensor.shape, strict=False):
        if index is not None:
            places = places * length + index.to(places) % length
    return places.flatten()


def _repeats(index: Tensor, axis: int) -> bool:
    return index.dim() > 0 and bool((index.sort(axis).values.diff(dim=axis) == 0).any())
