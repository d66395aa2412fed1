"""Imports transformers into the warm interpreter, so that each process of a task does not spend seconds on it.

That interpreter is unconfined and a task is untrusted, so a task can only choose among transformers' own models.
"""

import ctypes
import gc
import importlib
import os
import re
import signal
import threading
from collections.abc import Iterable

_HARMLESS = re.compile(r"transformers\.(modeling_utils|models\.([a-z0-9_]+)\.(modeling|configuration)_\2)")
_TRIAL_SECONDS = 120
_tried: set[str] = set()


def preloadable(imported: Iterable[str]) -> list[str]:
    """Of the modules that a task imports, those worth preloading."""
    names = set(imported)
    common = ["transformers.modeling_utils"] if any(name.split(".")[0] == "transformers" for name in names) else []
    return common + sorted(filter(_HARMLESS.fullmatch, names))


def preload(names: list[str]) -> None:
    """Called in the warm interpreter. What fails here is left to the task's own process, which reports it."""
    new = [name for name in names if name not in _tried and _HARMLESS.fullmatch(name)]
    _tried.update(new)
    if new and _survives_a_fork(new):
        _import(new)
        gc.freeze()


def _import(names: list[str]) -> None:
    # Imports note folders in the environment, such as the compiler's cache, that a confined process cannot write.
    variables = dict(os.environ)
    for name in names:
        importlib.import_module(name)
    os.environ.clear()
    os.environ.update(variables)


def _survives_a_fork(names: list[str]) -> bool:
    """transformers imports whichever of many libraries are installed, and one of them may start CUDA or a thread."""
    answer, tell = os.pipe()
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.alarm(_TRIAL_SECONDS)
            _import(names)
            if threading.active_count() == 1 and not _cuda_is_started():
                os.write(tell, b"y")
        finally:
            os._exit(0)
    os.close(tell)
    with os.fdopen(answer, "rb") as pipe:
        return pipe.read(1) == b"y"


def _cuda_is_started() -> bool:
    """By whichever library. Until then, the driver answers this question with an error."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
