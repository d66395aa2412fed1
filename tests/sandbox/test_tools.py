"""What a candidate holds under Nsight Compute, for which `env` stands in."""

import json
import re
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
from trials import LEAKY

from kernelagent.sandbox.devices import gpus as devices
from kernelagent.sandbox.devices.candidate_builds import CandidateBuilds
from kernelagent.sandbox.devices.tools import Tools
from kernelagent.sandbox.harness.protocol import Job
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.sandbox.profiling.messages import Examination
from kernelagent.schema.settings import JudgeSettings

CAP_PERFMON = 1 << 38
CANDIDATE = """
import json, os
try:
    others = open("/proc/{pid}/environ").read()
except PermissionError:
    others = None
open("{report}", "w").write(json.dumps([open("/proc/self/status").read(), others]))
os._exit(0)
"""


def capabilities(status):
    return int(re.search(r"CapEff:\t(\w+)", status)[1], 16)


@pytest.mark.skipif(not capabilities(Path("/proc/self/status").read_text()) & CAP_PERFMON, reason="needs CAP_PERFMON")
@pytest.mark.parametrize(("restricted", "kept"), [(1, CAP_PERFMON), (0, 0)])
def test_it_keeps_only_the_capability_that_the_counters_need(warm, tmp_path, monkeypatch, restricted, kept):
    Path("params").write_text(f"ModifyDeviceFiles: 1\nRmProfilingAdminOnly: {restricted}\n")
    monkeypatch.setattr(devices, "_DRIVER_SETTINGS", "params")
    report = tmp_path / "report"
    report.touch()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"CANARY": "1"}) as bystander:
        source = CANDIDATE.format(pid=bystander.pid, report=report)
        builds = CandidateBuilds(None, Job(task=LEAKY, settings=JudgeSettings(), kind="cpu"), source, stock=False)
        Tools(warm, Policy(write=[report]), nullcontext).run(builds, Examination(command=["env"], counters=True), 120)
    status, others = json.loads(report.read_text())
    assert (capabilities(status), others) == (kept, None)
