"""Lets other tasks use the GPU while `max-autotune` compiles kernels, and takes it back whenever that times one."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

_COMPILE_THREADS = 4


class SharedLease:
    """The judge's lease on the device. Inductor compiles in some threads while it measures in another."""

    def __init__(self, ask: Callable[[bool], None]) -> None:
        """`ask` returns once the lease is held, or given up."""
        self._ask, self._lock = ask, threading.Lock()
        self._held, self._users = True, 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """It stays held afterwards, since measurements come in runs."""
        with self._lock:
            self._set(True)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1

    def give_up(self) -> None:
        with self._lock:
            if not self._users:
                self._set(False)

    def _set(self, held: bool) -> None:
        if held != self._held:
            self._ask(held)
            self._held = held


@contextmanager
def compiling(lease: SharedLease) -> Iterator[None]:
    """On a GPU. The lease is held again at the end."""
    import triton  # type: ignore[import-untyped]
    from torch._dynamo.callback import callback_handler
    from torch._inductor.runtime.benchmarking import benchmarker

    compile_kernel, measure = triton.compile, benchmarker.benchmark_gpu

    def compile_without_the_device(*args: Any, **kwargs: Any) -> Any:
        lease.give_up()
        return compile_kernel(*args, **kwargs)

    def take_back(*_: object) -> None:
        with lease.held():
            pass

    callback_handler.register_end_callback(take_back)  # Before the compiled code first runs.
    try:
        with (
            patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS=str(_COMPILE_THREADS)),
            patch.object(triton, "compile", compile_without_the_device),
            patch.object(benchmarker, "benchmark_gpu", lease.held()(measure)),
        ):
            yield
    finally:
        callback_handler.remove_end_callback(take_back)
        take_back()
