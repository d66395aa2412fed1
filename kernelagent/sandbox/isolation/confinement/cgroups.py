"""What this process may use of the machine. Slurm, systemd and containers set that on its cgroup, or on one above."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SELF = Path("/proc/self")


def host_memory() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory"):
        for limit in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            sizes += _numbers(group / limit)
    return min(sizes)


def host_cores() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in version 2 and in version 1."""
    own = {name: path for _, names, path in _rows("cgroup", ":", 2) for name in names.split(",")}
    for _, _, _, root, mount, *_, kind, _, options in _rows("mountinfo", " "):
        name = "" if kind == "cgroup2" else controller
        if name in own and (kind == "cgroup2" or (kind == "cgroup" and controller in options.split(","))):
            # A container's mount may begin part of the way down.
            inner = Path(own[name]).relative_to(root) if Path(own[name]).is_relative_to(root) else Path()
            yield from (mount / folder for folder in (inner, *inner.parents))


def _rows(name: str, separator: str, splits: int = -1) -> list[list[str]]:
    with suppress(OSError):
        return [line.split(separator, splits) for line in os.fsdecode((_SELF / name).read_bytes()).split("\n") if line]
    return []


def _numbers(*files: Path) -> list[int]:
    """None from a file that is absent, or that says `max`."""
    numbers = []
    for file in files:
        with suppress(OSError, ValueError):
            numbers += [int(word) for word in file.read_text().split()]
    return numbers
