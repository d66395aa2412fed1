"""The one function through which baselines and candidates are timed."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kernelagent.sandbox.harness.hardware import Hardware

Stopwatch = Callable[[Callable[..., Any], list[Any]], tuple[Any, int]]


def stopwatch(hardware: Hardware) -> Stopwatch:
    """Binds the clock and the device's functions now, before a candidate could replace them."""
    flush, synchronize, clock = hardware.flush, hardware.synchronize, time.perf_counter_ns

    def time_call(model: Callable[..., Any], arguments: list[Any]) -> tuple[Any, int]:
        """The output, and the nanoseconds that a caller waits for it: on all streams, launches included."""
        flush()
        synchronize()
        start = clock()
        output = model(*arguments)
        synchronize()
        return output, clock() - start

    return time_call


@contextmanager
def undisturbed(core: int | None) -> Iterator[None]:
    """No garbage collection; and, if a core is given, both sides launch from that one, since cores differ."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores if core is None else {core})
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        os.sched_setaffinity(0, cores)
