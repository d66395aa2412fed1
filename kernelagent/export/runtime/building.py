"""Finds the candidate's extension in a wheel or in PyTorch's cache, or else builds it with stock `load_inline`."""

import contextlib
import importlib.util
import inspect
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import cpp_extension

from kernelagent.export.runtime.naming import renamed, variant

_POSITIONAL = "name cpp_sources cuda_sources sycl_sources functions extra_cflags extra_cuda_cflags"
_EXTENSIONS: dict[tuple[str, torch.device | None], Any] = {}


def loader(candidate: str, device: torch.device) -> Callable[..., Any]:
    """What the candidate gets for `load_inline`."""
    stock = cpp_extension.load_inline
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else ()

    def load_inline(*args: Any, **kwargs: Any) -> Any:
        options = renamed(candidate, dict(zip(_POSITIONAL.split()[: len(args)], args, strict=True)) | kwargs)
        # Each GPU gets a copy, since static variables hold handles. What registers names can be loaded only once.
        registers = re.search(r"TORCH_LIBRARY|\b(class|enum)_\b", options["cpp_sources"] + options["cuda_sources"])
        if (key := (options["name"], None if registers else device)) not in _EXTENSIONS:
            folder = variant(candidate, capability)
            cached = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root(), folder)
            shipped = Path(inspect.getfile(loader)).parent / "build" / folder
            # PyTorch adds a number to a name that this process has tried to build before.
            if found := [path for place in (shipped, cached) for path in place.glob(f"{options['name']}*.so")]:
                _EXTENSIONS[key] = _load(found[0], options.get("is_python_module", True))
            else:
                _EXTENSIONS[key] = _build(stock, options, cached.absolute(), capability)
        return _EXTENSIONS[key]

    return load_inline


def _load(library: Path, is_python_module: bool) -> Any:
    if not is_python_module:
        torch.ops.load_library(str(library))
        return str(library)
    with contextlib.ExitStack() as stack:
        if any(library.stem.startswith(name) for name, _ in _EXTENSIONS):
            library = Path(shutil.copy(library, stack.enter_context(tempfile.TemporaryDirectory())))
        # pybind11 hands out the same module again for the same name.
        spec: Any = importlib.util.spec_from_file_location(f"copy{len(_EXTENSIONS)}.{library.stem}", library)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _build(stock: Callable[..., Any], options: dict[str, Any], cache: Path, capability: tuple[int, ...]) -> Any:
    """In a folder of its own, so that neither another process nor a killed build can be in the way."""
    cache.mkdir(parents=True, exist_ok=True)
    home = (capability and find_cuda_home()) or cpp_extension.CUDA_HOME
    with tempfile.TemporaryDirectory(dir=cache) as folder, mock.patch.dict(os.environ):
        _extend("PATH", [sysconfig.get_path("scripts")])  # ninja lies there, also if the environment is not active.
        if capability:
            _use_wheels(Path(folder))
            os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}+PTX".format(*capability)
        with mock.patch.object(cpp_extension, "CUDA_HOME", home):
            extension = stock(**options | {"build_directory": folder})
        for library in Path(folder).glob(f"{options['name']}*.so"):  # The judge's load_inline builds elsewhere.
            library.replace(cache / library.name)
    return extension


def find_cuda_home() -> str | None:
    """The toolkit that the user named, or else the first that suits PyTorch."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    wanted = f"__CUDACC_VER_MAJOR__={str(torch.version.cuda).partition('.')[0]}"
    usual = ["nvcc", *(f"{home}/bin/nvcc" for home in [*_wheels(), "/usr/local/cuda"])]
    for nvcc in filter(shutil.which, [f"{named}/bin/nvcc"] * bool(named) + usual):
        # nvcc is asked where it lives, since what is on the PATH may be a wrapper script.
        with contextlib.suppress(OSError):
            said = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
            here = re.search(r"#\$ _HERE_=(.+)", said.stderr)
            if here and (wanted in said.stderr or nvcc == f"{named}/bin/nvcc"):
                return str(Path(here[1]).resolve().parent)
    return None


def _use_wheels(links: Path) -> None:
    """NVIDIA's wheels fill the toolkit's gaps. They have libcudart.so.13, where the linker wants libcudart.so."""
    for library in (library for wheel in _wheels() for library in sorted(wheel.glob("lib/lib*.so.*"))):
        with contextlib.suppress(FileExistsError):
            (links / f"{library.name.partition('.so.')[0]}.so").symlink_to(library)
    _extend("LIBRARY_PATH", [links])
    _extend("CPLUS_INCLUDE_PATH", [wheel / "include" for wheel in _wheels()])
    _extend("LD_RUN_PATH", [wheel / "lib" for wheel in _wheels()])


def _wheels() -> list[Path]:
    return [include.parent for place in sys.path for include in sorted(Path(place).glob("nvidia/*/include"))]


def _extend(variable: str, folders: list[Any]) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), *map(str, folders)]))
