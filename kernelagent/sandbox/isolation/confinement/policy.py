"""What one confined process is allowed."""

import os
from pathlib import Path

from pydantic import BaseModel, Field

from kernelagent.sandbox.isolation.confinement.cgroups import host_memory as host_memory

GIB = 1 << 30


class Limits(BaseModel):
    """For the process and all that it starts, together."""

    memory_bytes: int = Field(default_factory=lambda: host_memory() * 3 // 4)
    processes: int = 64
    threads: int = Field(default_factory=lambda: 1024 + 8 * (os.cpu_count() or 1))
    file_bytes: int = 2 * GIB
    """For one file."""
    scratch_bytes: int = 4 * GIB
    output_bytes: int = 16 << 20


class Policy(BaseModel):
    read: list[Path] = []
    """Beside the system and the Python installation."""
    listed: list[Path] = []
    """Folders whose entries it may list, and not read."""
    write: list[Path] = []
    """Beside its own scratch folder."""
    packages: list[str] = []
    """The top-level names that tasks import. A folder without `__init__.py` is readable only if it is among them."""
    gpu: bool = False
    counters: bool = False
    """It keeps CAP_PERFMON, if root has that, with which the driver lets it read the GPU's performance counters."""
    limits: Limits = Field(default_factory=Limits)
    background: bool = False
    """It gives way on a core that another process needs. Sharing one adds milliseconds to a timed call."""
    confine: bool = True
    """False where only our own code runs, or where that code confines itself before it runs any other."""
