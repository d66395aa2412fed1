"""The files of a cgroup, laid out as Slurm and Docker do."""

import os
from pathlib import Path

import pytest

from kernelagent.sandbox.isolation.confinement import cgroups

GIB = 1 << 30
JOB = "system.slice/slurmstepd.scope/job_7"
LAYOUTS = {
    "a job's limit, above its task": (
        f"0::/{JOB}/step_0/user/task_0",
        ["/ HERE/fs rw shared:9 - cgroup2 cgroup2 rw"],
        {
            f"fs/{JOB}/memory.max": GIB,
            f"fs/{JOB}/cpu.max": "250000 100000",
            f"fs/{JOB}/step_0/user/task_0/memory.max": "max",
            f"fs/{JOB}/step_0/user/task_0/cpu.max": "max 100000",
            "fs/system.slice/slurmstepd.scope/job_8/memory.max": 1,
        },
    ),
    "version 1": (
        "5:memory:/slurm/uid_1/job_7/step_0\n3:cpu,cpuacct:/slurm\n2:cpuset:/other\n0::/",
        ["/ HERE/memory rw - cgroup cgroup rw,memory", "/ HERE/cpu rw - cgroup cgroup rw,cpu,cpuacct"],
        {
            "memory/slurm/uid_1/job_7/memory.limit_in_bytes": GIB,
            "memory/slurm/uid_1/job_7/step_0/memory.limit_in_bytes": 2**63 - 4096,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/slurm/cpu.cfs_quota_us": 300000,
            "cpu/slurm/cpu.cfs_period_us": 100000,
        },
    ),
    "a container that sees only its own": (
        "0::/docker/abc",
        ["/docker/abc HERE/fs ro - cgroup2 cgroup rw"],
        {"fs/memory.max": GIB, "fs/cpu.max": "300000 100000"},
    ),
}


@pytest.fixture(autouse=True)
def large_host(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_SELF", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_limits_are_those_of_the_cgroup(name, tmp_path):
    groups, mounts, files = LAYOUTS[name]
    mountinfo = "\n".join(f"36 27 0:32 {mount}".replace("HERE", str(tmp_path)) for mount in mounts)
    for file, text in {"cgroup": groups, "mountinfo": mountinfo, **files}.items():
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(f"{text}\n")
    assert (cgroups.host_memory(), cgroups.host_cores()) == (GIB, 3)


def test_without_a_cgroup_they_are_the_hosts():
    assert (cgroups.host_memory(), cgroups.host_cores()) == (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        64,
    )
