"""Calls stock `load_inline`, having cleared what trips it up on ordinary machines."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from kernelagent.export.runtime.isolation import environment, replaced
from kernelagent.export.runtime.libraries import private_copy

_LOADED: dict[str, Any] = {}


@contextlib.contextmanager
def careful_builds(device: torch.device, own: dict[str, Any]) -> Iterator[None]:
    """Inside, `load_inline` gives each extension a name of its own, and finds its tools. `own` keeps one model's."""
    stock = cpp_extension.load_inline

    def load_inline(name: str, cpp_sources: Any, cuda_sources: Any = None, *rest: Any, **options: Any) -> Any:
        sources = [_with_any_name(source, name) for source in (cpp_sources, cuda_sources)]
        options.pop("build_directory", None)
        # One for each GPU, since an extension may keep handles and workspaces in static variables.
        identity = repr((name, sources, rest, options, str(device), _capability(device), torch.__version__))
        unique = f"{name}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        text = "".join(filter(None, sources))
        if unique not in _LOADED:
            # Operators that are registered under the extension's name are called by that name.
            keeps_name = re.search(r"TORCH_LIBRARY\w*\(\s*TORCH_EXTENSION_NAME", text)
            arguments = (name if keeps_name else unique, *sources, *rest)
            own[unique] = _LOADED[unique] = _build(stock, unique, device, arguments, options)
        elif unique not in own:
            own[unique] = private_copy(_LOADED[unique], text)
        return own[unique]

    with replaced(cpp_extension, "load_inline", load_inline):
        yield


def _with_any_name(source: str | list[str] | None, name: str) -> str | None:
    text = "\n".join(source) if isinstance(source, list) else source
    return text and re.sub(rf"(PYBIND11_MODULE\s*\(\s*){re.escape(name)}\b", r"\1TORCH_EXTENSION_NAME", text)


def _build(stock: Callable[..., Any], unique: str, device: torch.device, arguments: Any, options: Any) -> Any:
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    folder = Path(root, sys.implementation.cache_tag, unique).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    # ninja lies beside Python, which is not on the PATH unless the environment was activated.
    variables = {"PATH": _extended("PATH", [Path(sysconfig.get_path("scripts"))])}
    home = cpp_extension.CUDA_HOME
    with (folder / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        # A killed build leaves this behind, and some versions of PyTorch then wait for ever.
        (folder / "lock").unlink(missing_ok=True)
        if device.type == "cuda":
            home = find_cuda_home() or home
            variables |= cuda_variables(folder, _capability(device))
        with environment(**variables), replaced(cpp_extension, "CUDA_HOME", home):
            return stock(*arguments, build_directory=str(folder), **options)


def _capability(device: torch.device) -> str:
    return "{}.{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else ""


def find_cuda_home() -> str | None:
    """The toolkit that the user named, or else the first that suits PyTorch."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    programs = [shutil.which("nvcc"), *(home / "bin/nvcc" for home in [*_wheels(), Path("/usr/local/cuda")])]
    for nvcc in filter(None, [named and Path(named, "bin/nvcc"), *programs]):
        # nvcc is asked where it lives, since what is on the PATH may be a wrapper script.
        with contextlib.suppress(OSError):
            command = [str(nvcc), "--dryrun", "-E", "-x", "cu", os.devnull]
            said = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
            if here := re.search(r"#\$ _HERE_=(.+)", said):
                major = str(torch.version.cuda).partition(".")[0]
                if (named and nvcc == Path(named, "bin/nvcc")) or f"__CUDACC_VER_MAJOR__={major}" in said:
                    return str(Path(here[1]).resolve().parent)
    return None


def cuda_variables(folder: Path, capability: str) -> dict[str, str]:
    """NVIDIA's wheels fill the toolkit's gaps. They have libcudart.so.13, where the linker wants libcudart.so."""
    links = folder / "links"
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir()
    for library in (library for wheel in _wheels() for library in sorted(wheel.glob("lib/lib*.so.*"))):
        with contextlib.suppress(FileExistsError):
            (links / f"{library.name.partition('.so.')[0]}.so").symlink_to(library)
    return {
        "TORCH_CUDA_ARCH_LIST": f"{capability}+PTX",
        "CPLUS_INCLUDE_PATH": _extended("CPLUS_INCLUDE_PATH", [wheel / "include" for wheel in _wheels()]),
        "LIBRARY_PATH": _extended("LIBRARY_PATH", [links]),
        "LD_RUN_PATH": _extended("LD_RUN_PATH", [wheel / "lib" for wheel in _wheels()]),
    }


def _wheels() -> list[Path]:
    return [include.parent for place in sys.path for include in sorted(Path(place).glob("nvidia/*/include"))]


def _extended(variable: str, folders: list[Path]) -> str:
    return os.pathsep.join(filter(None, [os.environ.get(variable), *map(str, folders)]))
