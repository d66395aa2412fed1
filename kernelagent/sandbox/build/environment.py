"""The environment of a confined compiler, the same for both build paths."""

import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from kernelagent.sandbox.toolchain import Toolchain


def enter(toolchain: Toolchain, capability: str | None) -> None:
    programs = [program.parent for program in (toolchain.ninja, toolchain.cxx, *toolchain.binutils.values()) if program]
    os.environ.update(
        PATH=_joined([*programs, *os.get_exec_path()]),
        CXX=str(toolchain.cxx),
        # Plain quotes in messages.
        LC_ALL="C",
        # What load_inline picks for one GPU. So `wgmma` needs the candidate's own -gencode, as it would for a user.
        TORCH_CUDA_ARCH_LIST=f"{capability or '7.5'}+PTX",
    )
    if multiarch := _multiarch(toolchain):
        os.environ["CPLUS_INCLUDE_PATH"] = _joined(multiarch)
    if toolchain.cuda_home is None:
        return
    # conda's toolkit has its headers and libraries only under targets/.
    targets = [] if (toolchain.cuda_home / "include/cuda_runtime.h").exists() else toolchain.cuda_home.glob("targets/*")
    others = [*targets, *toolchain.wheels]
    libraries = [toolchain.cuda_home / "lib64", *(other / "lib" for other in others)]
    os.environ.update(
        # Searched after the toolkit, so the wheels only fill its gaps.
        CPLUS_INCLUDE_PATH=_joined([*(other / "include" for other in others), *multiarch]),
        LIBRARY_PATH=_joined([_unversioned(libraries), toolchain.cuda_home / "lib64" / "stubs"]),
        LD_RUN_PATH=_joined([folder for folder in libraries if folder.is_dir()]),
    )


def _multiarch(toolchain: Toolchain) -> list[Path]:
    """Debian's pyconfig.h includes <x86_64-linux-gnu/...>, which only the system's own compiler finds."""
    name, python = sysconfig.get_config_var("MULTIARCH"), toolchain.python_include
    if not (name and python and (python.parent / name).is_dir()) or str(toolchain.cxx).startswith("/usr/bin/"):
        return []
    link = Path("multiarch", name).absolute()
    link.parent.mkdir(exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(python.parent / name)
    return [link.parent]


def _unversioned(folders: list[Path]) -> Path:
    """Wheels have libcublas.so.13, but -lcublas looks for libcublas.so."""
    links = Path("links").absolute()
    links.mkdir(exist_ok=True)
    for folder in folders:
        for library in sorted(folder.glob("lib*.so.*")):
            link = links / (library.name.partition(".so.")[0] + ".so")
            if not link.is_symlink():
                link.symlink_to(library)
    return links


def _joined(folders: Sequence[Path | str]) -> str:
    return os.pathsep.join(map(str, folders))
