"""The few system calls that Python's standard library lacks."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

PR_SET_PDEATHSIG = 1
PR_SET_SECCOMP = 22
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
_CAP_PERFMON = 38


def syscall(number: int, *arguments: int | bytes | None) -> int:
    return _checked(_libc.syscall(ctypes.c_long(number), *map(_word, arguments)))


def prctl(option: int, first: int, second: bytes | None = None) -> None:
    _checked(_libc.prctl(option, _word(first), _word(second), _word(0), _word(0)))


def give_up_privileges(*, counters: bool = False) -> None:
    """Drops root's capabilities, for good: no program that is started later regains any.

    With `counters`, CAP_PERFMON stays.
    """
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
    held = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable: three low words, then three high ones.
    _checked(_libc.capget(version_3, held))
    kept = [word & (1 << (_CAP_PERFMON - 32)) if counters else 0 for word in held[3:]]
    _checked(_libc.capset(version_3, (ctypes.c_uint32 * 6)(0, 0, 0, *kept)))


def _word(argument: int | bytes | None) -> ctypes.c_long | bytes | None:
    return ctypes.c_long(argument) if isinstance(argument, int) else argument


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
