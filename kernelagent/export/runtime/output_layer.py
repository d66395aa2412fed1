"""Makes one module of a language model's output layer and its loss, which transformers has as the tail of `forward`.

In a training call with labels, the layer hands on its input in place of logits, and the loss function calls it again
with the labels. Whatever else takes that input for logits gets an error.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn


class OutputLayer(nn.Linear):
    """Given labels, it returns the sum of their cross-entropies, and not the logits."""

    withhold = None

    def __call__(self, hidden: Any, *labels: Any) -> Any:
        return super().__call__(hidden, *labels) if labels or not self.withhold else self.withhold(hidden)

    def forward(self, hidden: Any, labels: Any = None) -> Any:
        logits = nn.functional.linear(hidden, self.weight, self.bias)
        if labels is None:
            return logits
        return nn.functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten(), reduction="sum")


class LogitsNotComputed:
    def __init__(self, hidden: Any) -> None:
        self.hidden = hidden

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise AttributeError(
            "In train mode, a call with labels computes no logits: a kernel goes straight to the loss. "
            "To get them, leave out labels, or call model.eval() or unpatch(model)."
        )

    def __getattr__(self, _: Any) -> NoReturn:
        self.__torch_function__()

    __getitem__ = __getattr__


@contextmanager
def output_layers(model: Any) -> Iterator[None]:
    """Inside it each `lm_head` is an `OutputLayer`, and afterwards only one that is patched."""
    parents: list[Any] = [x for x in model.modules() if "lm_head" in x._modules] if isinstance(model, nn.Module) else []
    for parent in filter(_has_the_usual_tail, parents):
        parent.lm_head.__class__ = OutputLayer
        parent.loss_function = loss = functools.partial(_loss, parent.lm_head, parent.loss_function)
        parent._output_layer = parent.lm_head, loss, parent.register_forward_pre_hook(_note_labels, with_kwargs=True)
    try:
        yield
    finally:
        for parent in parents:
            if "_output_layer" in vars(parent) and not hasattr(parent._output_layer[0], "_exports"):
                head, loss, hook = vars(parent).pop("_output_layer")
                hook.remove()
                vars(head).pop("withhold", None)
                head.__class__ = nn.Linear
                if parent.loss_function is loss:  # Else the user has set another since.
                    del parent._loss_function


def _has_the_usual_tail(parent: Any) -> bool:
    head = parent.lm_head
    is_watched = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
    if type(head) is not nn.Linear or is_watched or "_loss_function" in vars(parent):
        return False
    return getattr(getattr(parent, "loss_function", None), "__name__", "") == "ForCausalLMLoss"


def _note_labels(parent: Any, _: Any, kwargs: dict[str, Any]) -> None:
    trains = parent.training and torch.is_grad_enabled() and kwargs.get("labels") is not None
    parent.lm_head.withhold = LogitsNotComputed if trains else None


def _loss(head: Any, usual: Any, logits: Any, labels: Any, vocab_size: int, **options: Any) -> Any:
    """With the options of transformers' loss function. Each position predicts the next label."""
    head.withhold = None
    if not isinstance(logits, LogitsNotComputed):
        return usual(logits, labels, vocab_size, **options)
    hidden, logits.hidden, ignored = logits.hidden, None, options.get("ignore_index", -100)
    if (targets := options.get("shift_labels")) is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    targets = targets.to(hidden.device).reshape(hidden.shape[:-1])
    if (count := options.get("num_items_in_batch")) is None:
        count = (targets != ignored).sum()
    total = head(hidden, targets.masked_fill(targets == ignored, -100))
    return total / (count.to(total.device) if isinstance(count, torch.Tensor) else count)
