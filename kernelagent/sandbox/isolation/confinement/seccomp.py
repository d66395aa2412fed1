"""A system-call filter for what Landlock leaves open: sockets, other processes, and files' metadata."""

import ctypes
import errno
import os
import platform
import socket
import struct
from collections.abc import Iterable

from kernelagent.sandbox.isolation.confinement.linux import PR_SET_SECCOMP, prctl

# The audit code, and the column in the tables below.
_ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

Calls = dict[str, tuple[int | None, int | None]]

_REFUSED: Calls = {
    "connect": (42, 203),
    "io_uring_setup": (425, 425),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "unshare": (272, 97),
    "setns": (308, 268),
    "truncate": (76, 45),
    # System V objects and message queues are shared with the whole machine, and outlive their maker.
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semget": (64, 190),
    "semop": (65, 193),
    "semctl": (66, 191),
    "semtimedop": (220, 192),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
}
# These report success and do nothing, because ninja, linkers and shutil give up when they fail.
_IGNORED: Calls = {
    # Nothing leaves the process group, so one signal ends it all.
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "setpriority": (141, 140),
    "ioprio_set": (251, 30),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
}
# A candidate would gain from slowing its judge down.
_ON_ITSELF_ONLY: Calls = {
    "prlimit64": (302, 261),
    "sched_setaffinity": (203, 122),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
}
_SIGNALS: Calls = {
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
}
_PIDFD_SIGNAL: Calls = {"pidfd_send_signal": (424, 424)}
_SOCKET: Calls = {"socket": (41, 198), "socketpair": (53, 199)}

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _IGNORE, _REFUSE = 0x7FFF0000, 0x50000, 0x50000 | errno.EPERM
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_X32_CALLS = 0x40000000


def install(*, signals: bool) -> None:
    """Filters this thread and all that it starts. `signals` is for kernels whose Landlock cannot scope them."""
    if platform.machine() not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"no filter is written for {platform.machine()}")
    code = b"".join(_program(signals))
    memory = ctypes.create_string_buffer(code, len(code))
    prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(memory)))


def _program(signals: bool) -> list[bytes]:
    audit, column = _ARCHITECTURES[platform.machine()]
    rules = [
        (_REFUSED, [_step(_RETURN, _REFUSE)]),
        (_IGNORED, [_step(_RETURN, _IGNORE)]),
        (_ON_ITSELF_ONLY, [*_require(_FIRST_ARGUMENT, [0], _IGNORE), _step(_RETURN, _ALLOW)]),
        # CUDA opens a Unix socket as it starts. Without `connect` or datagrams, one reaches nothing.
        (
            _SOCKET,
            [
                *_require(_FIRST_ARGUMENT, [socket.AF_UNIX], _REFUSE),
                *_require(_SECOND_ARGUMENT, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], _REFUSE, mask=0xF),
                _step(_RETURN, _ALLOW),
            ],
        ),
    ]
    if signals:
        rules.append((_SIGNALS, [*_require(_FIRST_ARGUMENT, [0, os.getpid()], _REFUSE), _step(_RETURN, _ALLOW)]))
        rules.append((_PIDFD_SIGNAL, [_step(_RETURN, _REFUSE)]))
    program = [*_require(_ARCHITECTURE, [audit], _REFUSE), _step(_LOAD, _NUMBER)]
    program += [_step(_IF_AT_LEAST, _X32_CALLS, no=1), _step(_RETURN, _REFUSE)]
    for calls, body in rules:
        for numbers in calls.values():
            if (number := numbers[column]) is not None:
                program += [_step(_IF_EQUAL, number, no=len(body)), *body]
    return [*program, _step(_RETURN, _ALLOW)]


def _require(field: int, values: Iterable[int], otherwise: int, mask: int = 0xFFFFFFFF) -> list[bytes]:
    """Goes on if the field has one of the values, and else returns `otherwise`."""
    tests = [_step(_IF_EQUAL, value, yes=distance) for distance, value in enumerate(values, 1)]
    return [_step(_LOAD, field), _step(_AND, mask), *reversed(tests), _step(_RETURN, otherwise)]


def _step(code: int, operand: int, yes: int = 0, no: int = 0) -> bytes:
    return struct.pack("HBBI", code, yes, no, operand)
