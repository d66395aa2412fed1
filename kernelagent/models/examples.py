"""Runs the user's model on their examples, and leaves it as it was."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kernelagent.errors import UsageError
from kernelagent.sandbox.harness.values import leaves

_FORMS = "One call is a tensor, a tuple of positional arguments or a dict of keywords. A list holds several calls."


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for _, leaf in leaves(self, "") if isinstance(leaf, Tensor)]


class Function(nn.Module):
    """A plain function, as a module."""

    @classmethod
    def around(cls, model: Any) -> Any:
        if not inspect.isfunction(model):
            return model
        module = cls()
        vars(module)["forward"] = model
        return module


class Examples:
    """Some calls of the model, or a function that makes its own."""

    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model, self._function = model, example_inputs if callable(example_inputs) else None
        examples = example_inputs if isinstance(example_inputs, list) else [example_inputs]
        if not examples:
            raise UsageError(f"example_inputs is empty. {_FORMS}")
        self.calls = [] if self._function else [_call(example) for example in examples]
        for call in self.calls:
            try:
                inspect.signature(model.forward).bind(*call.args, **call.kwargs)
            except TypeError as error:
                raise UsageError(f"An example does not fit {type(model).__name__}.forward: {error}. {_FORMS}") from None
        tensors = [*model.parameters(), *model.buffers(), *(tensor for call in self.calls for tensor in call.tensors)]
        self.gpus = sorted({tensor.device for tensor in tensors if tensor.is_cuda}, key=str)

    def run(self) -> None:
        if self._function:
            self._function(self.model)
        for call in self.calls:
            self.model(*call.args, **call.kwargs)

    @contextmanager
    def undisturbed(self, *, trains: bool = False) -> Iterator[None]:
        """Eager, so that hooks run. Modes and random state are put back, as is whatever training changes."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(trains))
            if trains:
                stack.enter_context(Start(self.model).again())
            stack.enter_context(torch.random.fork_rng(self.gpus))
            if self._function or "torch._dynamo" in sys.modules:  # Else nothing is compiled, and the import is slow.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = trains
            yield


class Start:
    """A model's trained weights and its buffers as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._values = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._tensors().items()}

    @contextmanager
    def again(self) -> Iterator[None]:
        """The model has them before and after, and starts without gradients. No optimizer takes a step inside."""
        with ExitStack() as stack:
            self._restore()
            stack.callback(self._restore)
            stack.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad()))
            for weight in self.trained.values():
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            yield

    def _tensors(self) -> dict[str, Tensor]:
        return {**self.trained, **dict(self._model.named_buffers())}

    def _restore(self) -> None:
        for name, tensor in self._tensors().items():
            if name in self._values and tensor.shape == self._values[name].shape and all(tensor.stride()):
                tensor.data.copy_(self._values[name])


def _call(example: Any) -> Call:
    if isinstance(example, Mapping):
        return Call((), dict(example))
    if isinstance(example, list | tuple):
        return Call(tuple(example), {})
    if isinstance(example, Tensor):
        return Call((example,), {})
    raise UsageError(f"An example is a {type(example).__name__}. {_FORMS}")
