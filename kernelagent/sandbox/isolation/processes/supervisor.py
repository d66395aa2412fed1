"""The parent of one confined process: holds it to its limits, and ends it when the main process lets go or dies."""

import itertools
import os
import pkgutil
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kernelagent.sandbox.isolation.confinement import linux, watchdog
from kernelagent.sandbox.isolation.confinement.layers import confine
from kernelagent.sandbox.isolation.confinement.policy import Limits
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed, readable
from kernelagent.sandbox.isolation.processes.interpreter import tail
from kernelagent.sandbox.isolation.processes.messages import PAUSE, Ended, Spawn, Started

_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.05, 0.2
_NICENESS = 10
"""A tenth of the usual share. With less, a build could run out of time on a machine that is busy with other work."""


def fork(work: Callable[[], None], close: list[int]) -> int:
    """Runs `work` in a new process, which never returns to the caller's code."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        for fd in close:
            os.close(fd)
        work()
        status = 0
    except ChannelClosed:
        pass
    except BaseException:  # noqa: BLE001 - the process ends here, whatever was raised
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def supervise(request: Spawn, control_fd: int, pause_line: int, channel: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    control = Channel.from_fd(control_fd)
    with (
        tempfile.TemporaryDirectory(prefix="kernelagent-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as output,
    ):
        scratch = Path(folder).resolve()
        pid = fork(lambda: _run(request, channel, scratch, output.fileno()), close=[control_fd, pause_line])
        os.close(channel)
        try:
            control.send(Started(pid=pid, scratch=scratch))
            excess = _watch(pid, control_fd, pause_line, scratch, output.fileno(), request.policy.limits)
        finally:
            os.close(pause_line)  # Or a judge would wait for an answer to its next order.
            status = _end(pid)
        control.send(Ended(cause=excess or _describe(status), over_limit=bool(excess), output=tail(output.fileno())))
        # The scratch folder stays until the main process has taken what it wants.
        os.read(control_fd, 1)


def _run(request: Spawn, channel: int, scratch: Path, output: int) -> None:
    os.setsid()
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(scratch)
    # Triton has noted the home folder already, if the warm interpreter imported it.
    os.environ.update(HOME=str(scratch), TMPDIR=str(scratch), TRITON_HOME=str(scratch))
    tempfile.tempdir = None
    if not request.policy.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_FSIZE, request.policy.limits.file_bytes)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if request.policy.background:
        _give_way()
    entry = pkgutil.resolve_name(request.entry)
    if request.policy.confine:
        confine(request.policy, scratch, required=request.confinement_required)
    entry(Channel.from_fd(channel))


def _lower(limit: int, value: int) -> None:
    hard = resource.getrlimit(limit)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(limit, (value, value))


def _give_way() -> None:
    """Where the kernel shares the cores out by session, it is the session's niceness that counts."""
    with suppress(OSError):
        niceness = os.nice(_NICENESS)
        for _ in range(20):
            with suppress(BlockingIOError):  # Without root, the kernel takes one such change in 0.1 s.
                Path("/proc/self/autogroup").write_text(str(niceness))
                return
            time.sleep(0.1)


def _watch(pid: int, control: int, pause_line: int, scratch: Path, output: int, limits: Limits) -> str | None:
    """Returns when the process has ended or is to be ended; with the cause, if it broke a limit."""
    fds, members, used, is_idle = [control, pause_line], [pid], 0.0, False
    for tick in itertools.count(1):
        ready = readable(fds, _IDLE_POLL_SECONDS if is_idle else _POLL_SECONDS)
        if control in ready or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
        if pause_line in ready and not _obey(pause_line, pid):
            fds.remove(pause_line)
        # Frequent pauses mean that a clock is running, which a look at the limits would disturb. And a look reads
        # all of /proc, which is wasted on a lone process that has not run since the last, such as an idle judge.
        now = watchdog.cpu_time(pid)
        is_idle = not ready and now == used and members == [pid]
        if tick % 16 == 0 or not (ready or is_idle):
            members, used = watchdog.members_of(pid), now
            if cause := watchdog.excess(members, output, limits):
                return cause
        if tick % 16 == 0 and (cause := watchdog.scratch_excess(scratch, limits)):
            return cause
    return None


def _obey(pause_line: int, group: int) -> bool:
    """Stops or continues the group for its judge, which may not send signals itself."""
    try:
        if order := os.read(pause_line, 1):
            os.killpg(group, signal.SIGSTOP if order == PAUSE else signal.SIGCONT)
            os.write(pause_line, order)
    except OSError:
        return False
    return bool(order)


def _end(pid: int) -> int:
    """Kills the process and its group, waits until all are gone, and returns its wait status."""
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    # Orphans come to their supervisor, even those that left the group where no filter prevented it.
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG) == (0, 0):
                for orphan in watchdog.children(os.getpid()):
                    os.kill(orphan, signal.SIGKILL)
                time.sleep(0.002)
    return status


def _describe(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
