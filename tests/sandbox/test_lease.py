import errno
import fcntl
import os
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


def test_a_file_system_without_locks_names_the_setting(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (
        pytest.raises(MachineError, match=r"No locks available\. Set KERNELAGENT_LOCKS"),
        lease("gpu", threading.Event()),
    ):
        pass
