"""Finds what would keep a library from being imported, without running any of it."""

import ctypes
import re
import subprocess
from contextlib import suppress

from kernelagent.sandbox.build.job import LIBRARY, Job
from kernelagent.sandbox.build.request import BuildFailure


def check(job: Job) -> BuildFailure | None:
    request = job.request
    if request.is_python_module and f"PyInit_{request.name}" not in _run("nm", "-D", "--defined-only", LIBRARY).split():
        return BuildFailure(
            message="The extension defines no Python module. Pass `functions=[...]` to load_inline, "
            "or write PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) in cpp_sources."
        )
    return report(missing) if (missing := unresolved(job)) else None


def report(missing: list[str]) -> BuildFailure:
    lines = [f"linker: error: undefined symbol: {name[:400]}" for name in missing[:5]]
    hint = "  note: each declared function needs a definition with exactly the same parameter types"
    return BuildFailure(message="\n".join([*lines, hint]))


def undefined(*arguments: str) -> list[str]:
    """The symbols that an object file needs."""
    return re.findall(r" U ([^@\s]+)", _run("nm", "-u", *arguments))


def demangle(names: list[str]) -> list[str]:
    return _run("c++filt", "--", *names).splitlines() if names else []


def unresolved(job: Job) -> list[str]:
    # A handle also searches what its library depends on, which for this one is all of torch.
    scopes = [ctypes.CDLL(str(job.toolchain.torch_home / "lib" / "libtorch_python.so")), ctypes.CDLL(None)]
    missing = [name for name in undefined("-D", LIBRARY) if not any(_has(scope, name) for scope in scopes)]
    for needed in re.findall(r"NEEDED.*\[(.+)\]", _run("readelf", "-d", LIBRARY)) if missing else []:
        try:
            scopes.append(ctypes.CDLL(needed))
        except OSError:
            # The driver, say, or a library that only the run path finds. The import will tell.
            return []
    return demangle([name for name in missing if not any(_has(scope, name) for scope in scopes)])


def _has(scope: ctypes.CDLL, name: str) -> bool:
    with suppress(AttributeError):
        return scope[name] is not None
    return False


def _run(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
