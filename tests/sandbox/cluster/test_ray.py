"""Ray calls out to cloud metadata and usage servers, so its tests run where there is no network but loopback."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).with_name("scenarios.py")


def namespace():
    """The start of a command line that runs the rest in a new network namespace."""
    if shutil.which("unshare") and shutil.which("ip"):
        for flags in (["--net"], ["--net", "--map-root-user"]):
            prefix = ["unshare", *flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
            links = subprocess.run([*prefix, "ip", "-oneline", "link"], capture_output=True)
            if links.returncode == 0 and len(links.stdout.splitlines()) == 1:
                return prefix
    pytest.skip(
        "Ray is started only in a network namespace with loopback alone; `unshare` and `ip` can't make one here"
    )


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the extra `ray`")
def test_on_a_real_cluster():
    prefix = namespace()
    # Not under tmp_path: the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        inherited = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CC", "CXX", "PYTEST_ADDOPTS"]
        environment = {name: os.environ[name] for name in inherited if name in os.environ} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "KERNELAGENT_TEST_CACHE": os.environ["KERNELAGENT_CACHE"],
        }
        command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", f"--basetemp={home}/t", SCENARIOS]
        done = subprocess.run([*prefix, *command], env=environment, capture_output=True, text=True, timeout=900)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "skipped" not in done.stdout
