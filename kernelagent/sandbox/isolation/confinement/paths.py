"""The files that every confined process needs: the system, the Python installation and a few devices."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from kernelagent.sandbox.isolation.confinement import packages
from kernelagent.sandbox.isolation.confinement.landlock import LIST, READ, WRITE
from kernelagent.sandbox.isolation.confinement.policy import Policy

_SYSTEM = ["bin", "sbin", "lib*", "sys", "nix/store", "opt/cuda*", "opt/nvidia", "opt/rh"]
# Not all of /etc: root owns its secrets, with or without capabilities.
_ETC = ["ld.so.*", "alternatives", "localtime", "passwd", "group", "nsswitch.conf", "*-release", "python3*"]
# Not the whole prefix: a virtual environment may be made in a project's own folder.
_PREFIX = ["bin", "lib*", "include", "share", "targets", "nvvm", "*-conda-*", "pyvenv.cfg"]
_DEVICES = ["null", "zero", "full", "random", "urandom"]
_GPU_DEVICES = ["nvidia*", "dxg"]


def rules(policy: Policy, scratch: Path) -> Iterator[tuple[Path, int]]:
    yield from ((path, READ) for path in (*_system(), *_proc(policy), *policy.read))
    yield from ((path, LIST) for path in policy.listed)
    yield from _python(policy.packages)
    writable = [scratch, *policy.write, *_matches("/dev", _DEVICES)]
    if policy.gpu:
        # CUDA does not start unless it can name its threads.
        writable += [*_matches("/dev", _GPU_DEVICES), Path("/proc/self/task")]
    yield from ((path, WRITE) for path in writable)


def _system() -> Iterator[Path]:
    yield from _matches("/", _SYSTEM)
    yield from _matches("/etc", _ETC)
    # Container images keep the application, and so its .env, in /usr/src.
    yield from (path for path in Path("/usr").iterdir() if path.name != "src")
    yield from (Path(path) for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path.startswith("/"))


def _proc(policy: Policy) -> list[Path]:
    """CAP_PERFMON opens other processes' variables too, and so their keys."""
    return _matches("/proc", ["[!0-9]*"]) if policy.counters else [Path("/proc")]


def _python(imported: list[str]) -> Iterator[tuple[Path, int]]:
    installed = [Path(sys.executable), Path(__file__).parents[3]]
    for prefix in {sys.prefix, sys.base_prefix}:
        installed += _matches(prefix, _PREFIX)
    for folder in map(Path, sys.path):
        if packages.is_installation(folder) or not folder.is_dir():
            installed.append(folder)
        elif not any(folder.is_relative_to(path) for path in installed):
            yield folder, LIST
            yield from ((path, READ) for path in packages.on_path(folder, imported))
    for place in packages.redirected():
        yield place, LIST
        yield from ((path, READ) for path in packages.code_at(place))
    yield from ((path, READ) for path in installed)


def _matches(folder: str | Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in Path(folder).glob(pattern)]
