"""Confines the calling process, and says which layers this machine offers."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from kernelagent.errors import MachineError
from kernelagent.sandbox.isolation.confinement.policy import Policy


class Layer(BaseModel):
    name: str
    stops: str
    in_force: bool
    detail: str
    """The mechanism, or why it is missing."""


def confine(policy: Policy, scratch: Path, *, required: bool) -> None:
    """Call it before any thread is started. Unless `required`, a layer that the kernel lacks is left out."""
    from kernelagent.sandbox.isolation.confinement import landlock, linux, paths, renaming, seccomp

    steps: list[Callable[[], None]] = [
        lambda: linux.give_up_privileges(counters=policy.counters),
        lambda: landlock.restrict(paths.rules(policy, scratch)),
        lambda: seccomp.install(signals=landlock.abi() < landlock.SIGNAL_ABI),
    ]
    for apply in steps:
        with suppress(*() if required else (OSError,)):
            apply()
    if landlock.abi() == 1:
        renaming.copy_between_folders()


@cache
def probe() -> list[Layer]:
    if sys.platform != "linux":
        return [Layer(name="Linux", stops="everything", in_force=False, detail="kernelagent runs on Linux only")]
    from kernelagent.sandbox.isolation.confinement import landlock

    version, filtered = landlock.abi(), _seccomp_works()
    files = f"Landlock ABI {version}" if version else "needs Linux 5.13 or later, with Landlock enabled"
    calls = "seccomp" if filtered else "needs seccomp filters, on x86-64 or Arm64"
    scoped = version >= landlock.SIGNAL_ABI
    return [
        Layer(name="files", stops="reading your files; writing outside scratch", in_force=version > 0, detail=files),
        Layer(name="network", stops="every connection, local ones too", in_force=filtered, detail=calls),
        Layer(
            name="signals",
            stops="signals to other processes",
            in_force=scoped or filtered,
            detail=files if scoped else calls,
        ),
        Layer(name="lifetime", stops="processes that outlive their verdict", in_force=filtered, detail=calls),
        Layer(name="limits", stops="runaway memory, processes, files and output", in_force=True, detail="watchdog"),
        Layer(name="environment", stops="reading keys from variables", in_force=True, detail="allow-list"),
    ]


def require_all(*, confined: bool) -> None:
    if sys.platform != "linux":
        raise MachineError(
            "kernelagent runs on Linux only. On Windows use WSL 2; on a Mac, a Linux VM or a remote GPU."
        )
    if not confined:
        return
    if missing := [f"{layer.name} ({layer.detail})" for layer in probe() if not layer.in_force]:
        raise MachineError(
            f"Generated code cannot be confined here. Missing: {'; '.join(missing)}. "
            "On a machine that holds nothing you mind losing or leaking, pass --unconfined to run it all the same."
        )


def _seccomp_works() -> bool:
    """Tried in a process of its own, since a filter cannot be taken off."""
    trial = (
        f"import sys; sys.path.append({str(Path(__file__).parents[4])!r}); "
        "from kernelagent.sandbox.isolation.confinement import linux, seccomp; "
        "linux.give_up_privileges(); seccomp.install(signals=False)"
    )
    return subprocess.run([sys.executable, "-ISc", trial], capture_output=True, check=False).returncode == 0
