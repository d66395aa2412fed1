"""Keeps what a task or a candidate does to the process from outlasting it."""

import contextlib
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets the variables, and afterwards undoes every change to the environment."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Tensors made in inference mode do not count their changes, and a changed weight has to be noticed."""
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(gradients):
        yield


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Random numbers come from seed 0, as they did for the judge. Generators and settings are put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment())
        for read, write in _global_state():
            # PyTorch refuses to read its TF32 switches the old way once they were set the new way.
            with contextlib.suppress(RuntimeError):
                stack.callback(_put_back, read, write, read())
        # Seeding a GPU that has not started is queued, and could not be undone.
        for name in ("manual_seed", "manual_seed_all"):
            stack.enter_context(replaced(torch.cuda, name, lambda seed: None))
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(0)
        random.seed(0)
        torch.default_generator.manual_seed(0)
        yield


def _global_state() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    def switch(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
        return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)

    on_gpu = [(torch.cuda.get_rng_state, torch.cuda.set_rng_state)] if torch.cuda.is_initialized() else []
    return [
        *on_gpu,
        (random.getstate, random.setstate),
        (torch.get_rng_state, torch.set_rng_state),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        *(switch(torch.backends.cudnn, name) for name in ("allow_tf32", "benchmark", "deterministic", "enabled")),
    ]


def _put_back(read: Callable[[], Any], write: Callable[[Any], object], before: Any) -> None:
    with contextlib.suppress(RuntimeError):
        if isinstance(before, torch.Tensor) or read() != before:
            write(before)
