import errno
import fcntl
import os
import subprocess
import sys
import tempfile
import threading

import pytest

from kernelagent.errors import MachineError
from kernelagent.sandbox.devices.lease import lease


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELAGENT_LOCKS", str(tmp_path))


def test_the_lease_works_where_flock_is_a_byte_range_lock_as_on_nfs(monkeypatch, tmp_path):
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)
    for _ in ("makes the files", "finds them"):
        with lease("gpu", threading.Event()):
            assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o666}


OTHER_USER = """
import os, threading
from kernelagent.errors import MachineError
from kernelagent.sandbox.devices.lease import lease
given_up = threading.Event()
given_up.set()
with lease("loads the library", given_up):
    os.setgid(65534), os.setuid(65534)
for device in ("held", "free"):
    try:
        with lease(device, given_up):
            print("got it")
    except MachineError as error:
        print(error)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_users_share_the_lease(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)  # noqa: PTH101
        monkeypatch.setenv("KERNELAGENT_LOCKS", folder)
        with lease("free", threading.Event()):
            pass
        with lease("held", threading.Event()):
            said = subprocess.check_output([sys.executable, "-c", OTHER_USER], text=True)
    assert said.splitlines() == ["The evaluator was closed.", "got it"]


def test_a_file_system_without_locks_names_the_setting(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (
        pytest.raises(MachineError, match=r"No locks available\. Set KERNELAGENT_LOCKS"),
        lease("gpu", threading.Event()),
    ):
        pass
