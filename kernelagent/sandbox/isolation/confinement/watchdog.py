"""Holds a process group to its limits. Resource limits can't: they are per process, and root is exempt from some."""

import math
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from kernelagent.sandbox.isolation.confinement.policy import GIB, Limits

_MAX_FILES = 20_000


def excess(members: list[int], output: int, limits: Limits) -> str | None:
    """What the group has too much of, if anything. `output` is the file that it prints to."""
    if len(members) > limits.processes:
        return f"started more than {limits.processes} processes"
    used = sum(map(_status, members), Counter[str]())
    if used["Threads"] > limits.threads:
        return f"started more than {limits.threads} threads"
    if (used["RssAnon"] + used["RssShmem"]) * 1024 > limits.memory_bytes:
        return f"used more than {limits.memory_bytes / GIB:.1f} GiB of host memory"
    if os.fstat(output).st_size > limits.output_bytes:
        return f"printed more than {limits.output_bytes >> 20} MiB of output"
    return None


def scratch_excess(scratch: Path, limits: Limits) -> str | None:
    size = count = 0
    for folder, folders, files in os.walk(scratch):
        for name in files + folders:
            with suppress(OSError):
                size += Path(folder, name).lstat().st_blocks * 512
            count += 1
            if size > limits.scratch_bytes or count > _MAX_FILES:
                return f"wrote more than {limits.scratch_bytes / GIB:.1f} GiB or {_MAX_FILES} files"
    return None


def children(parent: int) -> list[int]:
    return [pid for pid in all_pids() if _status(pid)["PPid"] == parent]


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208 - no Path objects: it is hot


def members_of(group: int) -> list[int]:
    members = []
    for pid in all_pids():
        with suppress(OSError):
            if os.getpgid(pid) == group:
                members.append(pid)
    return members


def cpu_time(pid: int) -> float:
    """Of all its threads, on the clock that `clock_getcpuclockid` names. Else NaN, which equals nothing."""
    with suppress(OSError):
        return time.clock_gettime_ns(~pid << 3 | 2)
    return math.nan


def _status(pid: int) -> Counter[str]:
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
    except OSError:
        return Counter()
    fields = (line.split() for line in lines if line.startswith(("PPid:", "Threads:", "RssAnon:", "RssShmem:")))
    return Counter({field[0][:-1]: int(field[1]) for field in fields})
