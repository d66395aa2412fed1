"""Notes the launches of the Triton kernels that a candidate wrote itself."""

import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelagent.sandbox.build.request import BuildFailure
from kernelagent.sandbox.harness.fat_binaries import Compiled
from kernelagent.sandbox.worker.extensions import BuildFailed, Extensions

_MESSAGE_CHARACTERS = 1500


def watch(extensions: Extensions) -> None:
    if not importlib.util.find_spec("triton"):
        return  # The candidate's own import will say so.
    from triton.compiler import CompiledKernel, errors  # type: ignore[import-untyped]
    from triton.runtime import JITFunction  # type: ignore[import-untyped]

    def off_the_clock(work: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.monotonic()
            result = work(*arguments)
            extensions.on_compiled(time.monotonic() - start)
            return result

        return call

    # Loading a kernel may compile its launcher.
    compile_kernel, load_kernel = map(off_the_clock, (JITFunction._do_compile, CompiledKernel._init_handles))

    def compile_or_report(*arguments: Any) -> Any:
        try:
            return compile_kernel(*arguments)
        except errors.CompileTimeAssertionFailure:
            raise  # `triton.autotune` catches it, to pass over a configuration.
        except errors.CompilationError as error:
            extensions.failure = extensions.failure or BuildFailure(message=_with_causes(error))
            raise BuildFailed(_with_causes(error)) from None

    def load_and_count(kernel: Any) -> None:
        """Every way to launch a kernel leads through the launcher that is made here."""
        if kernel.module is None:
            load_kernel(kernel)
            if _is_own(kernel):
                kernel._run = extensions.counted(kernel._run)
                extensions.kernels[kernel.name] = Compiled(kernel.name, local_bytes=4 * kernel.n_spills)

    JITFunction._do_compile, CompiledKernel._init_handles = compile_or_report, load_and_count


def _is_own(kernel: Any) -> bool:
    """Those of torch.compile and of libraries are in other files. An export calls its candidate `__candidate__.py`."""
    function = getattr(kernel.src, "fn", None)  # One that was compiled from a file of IR has none.
    return function is not None and Path(function.fn.__code__.co_filename).stem.strip("_") == "candidate"


def _with_causes(error: BaseException) -> str:
    """Of an error in a function that the kernel calls, Triton's own message shows only the call."""
    cause = f"\n{_with_causes(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__}: {str(error)[-_MESSAGE_CHARACTERS:]}{cause}"
