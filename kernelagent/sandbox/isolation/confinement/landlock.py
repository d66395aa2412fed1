"""Limits files and signals with Landlock, which needs no privileges (Linux 5.13 and later)."""

import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from kernelagent.sandbox.isolation.confinement.linux import syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES = 1 << 6 | 1 << 11
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SIGNAL = 2

LIST = _READ_DIR
READ = _EXECUTE | _READ_FILE | _READ_DIR
WRITE = (1 << 15) - 1 & ~_MAKE_DEVICES
SIGNAL_ABI = 6


def abi() -> int:
    """The kernel's Landlock version; 0 if it has none."""
    try:
        return syscall(_CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(rules: Iterable[tuple[Path, int]]) -> None:
    """From here on, this thread and all that it starts have only the given rights beneath the given paths."""
    version = abi()
    handled = (1 << 13) - 1 | (_REFER if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNAL if version >= SIGNAL_ABI else 0)
    ruleset = syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    for path, rights in rules:
        _allow(ruleset, path, rights & handled)
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        fd = os.open(path, os.O_PATH)
    except OSError:
        return
    if not stat.S_ISDIR(os.fstat(fd).st_mode):
        rights &= _FILE_RIGHTS
    if rights:
        syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, fd), 0)
    # A rule holds an inode, and procfs makes new ones for entries that nobody keeps open.
    if not path.is_relative_to("/proc"):
        os.close(fd)
