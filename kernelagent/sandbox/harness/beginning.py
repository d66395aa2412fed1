"""What a process that may use torch.compile does before it has the device."""

import importlib
import os
from collections.abc import Callable
from contextlib import suppress

from kernelagent.sandbox.harness.protocol import Begin, Trying
from kernelagent.sandbox.isolation.processes.channel import Channel


def begin(channel: Channel, with_compiler: Callable[[], None] = lambda: None) -> None:
    order = channel.receive(Begin)
    if order.compile_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_HOME"] = str(order.compile_cache)
    if order.import_compiler:
        with suppress(ImportError):  # torch.compile will meet it again, and then it is reported.
            importlib.import_module("torch._inductor.compile_fx")
            with_compiler()
    channel.send(Trying(step=None))
