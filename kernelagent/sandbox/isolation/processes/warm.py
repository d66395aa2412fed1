"""The main process's handle on the warm interpreter, and on the processes forked from it."""

import os
import signal
import site
import socket
import threading
from contextlib import suppress
from typing import Self

from kernelagent.errors import MachineError
from kernelagent.sandbox.isolation.confinement.packages import imported_in_turn
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed, readable
from kernelagent.sandbox.isolation.processes.interpreter import start_interpreter
from kernelagent.sandbox.isolation.processes.messages import Ended, Ready, Spawn, Started
from kernelagent.sandbox.isolation.processes.preloading import preloadable
from kernelagent.sandbox.toolchain import newer_runtime
from kernelagent.schema.task import Task
from kernelagent.tasks.files import imported_modules

_SERVER = "kernelagent.sandbox.isolation.processes.server"
_START_SECONDS = 600
_END_SECONDS = 30
_INHERITED = ["PATH", "LD_LIBRARY_PATH", "TMPDIR", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "CXX", "CC"]


class Child:
    """A running process. Closing it ends all that it started, and deletes its scratch folder."""

    def __init__(self, control: Channel, pause_line: Channel, channel: Channel) -> None:
        self.channel = channel
        self.pause_line = pause_line
        """Whoever holds this socket can pause and resume the process."""
        self._control = control
        self._ended: Ended | None = None
        started = control.receive(Started, _START_SECONDS)
        self.pid, self.scratch = started.pid, started.scratch

    def ending(self) -> Ended:
        self._await_end(5)
        return self._ended or Ended(cause="stopped answering")

    def kill(self) -> None:
        """Safe from any thread: whoever waits on the channel gets `ChannelClosed`."""
        with suppress(OSError):
            self._control.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.kill()
        self._await_end(_END_SECONDS)
        if not self.closed:
            readable([self._control.fileno()], _END_SECONDS)  # The supervisor hangs up once it has cleaned up.
        for channel in (self._control, self.pause_line, self.channel):
            channel.close()

    @property
    def closed(self) -> bool:
        return self._control.fileno() < 0

    def _await_end(self, seconds: float) -> None:
        if self._ended is not None:
            return
        try:
            self._ended = self._control.receive(Ended, seconds)
        except TimeoutError:
            pass
        except ChannelClosed:
            # Its supervisor was killed. The process follows by itself, but not what it started.
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            self._ended = Ended(cause="was killed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Server:
    """The interpreter that forks, which is started again if it is lost."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment, self._lock, self._closed = environment, threading.Lock(), False
        self._start()

    def fork(self, request: Spawn) -> Child | None:
        with self._lock:
            for last_try in (False, True):
                with suppress(ChannelClosed, TimeoutError):
                    return None if self._closed else self._fork(request)
                self._stop()
                if not (last_try or self._closed):
                    self._start()
        return None

    def close(self) -> None:
        self._closed = True
        self.process.kill()
        with self._lock:
            self._stop()

    def _start(self) -> None:
        self.process, self._channel = start_interpreter(_SERVER, self._environment)
        self._ready = False

    def _stop(self) -> None:
        with self.process:
            self.process.kill()
        self._channel.close()

    def _fork(self, request: Spawn) -> Child:
        if not self._ready and (error := self._channel.receive(Ready, _START_SECONDS).error):
            raise MachineError(f"Cannot import torch: {error}. Install it again into this environment.")
        self._ready = True
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        with theirs[0], theirs[1], theirs[2]:
            self._channel.send(request)
            self._channel.send_fds([end.fileno() for end in theirs])
        return Child(*map(Channel, ours))


class Warm:
    """An interpreter that has imported torch, so that a process forked from it starts in milliseconds."""

    def __init__(self, gpu: str | None = None, *, confined: bool = True) -> None:
        """`gpu` is the UUID of the one GPU that its children may see."""
        self.confined = confined
        self._server, self._lock, self._closed = Server(_environment(gpu)), threading.Lock(), False
        self._children: list[Child] = []
        self._packages: set[str] = set()
        self._preload: set[str] = set()

    def expect(self, task: Task) -> None:
        """From now on, new processes can import what the task imports, and find the slowest of it imported."""
        modules = imported_modules(task)
        self._packages |= imported_in_turn({name.partition(".")[0] for name in modules} - self._packages)
        self._preload.update(preloadable(modules))

    def spawn(self, entry: str, policy: Policy) -> Child:
        """Calls `module:function` with a channel, in a new confined process whose folder is its scratch folder."""
        policy = policy.model_copy(update={"packages": sorted(self._packages)})
        request = Spawn(entry=entry, policy=policy, confinement_required=self.confined, preload=sorted(self._preload))
        with self._lock:
            if not self._closed and (child := self._server.fork(request)):
                self._children = [*(other for other in self._children if not other.closed), child]
                return child
        self.require_open()
        raise MachineError("Cannot start a sandboxed process. Check the free memory, and the temporary folder's space.")

    def require_open(self) -> None:
        if self._closed:
            raise MachineError("The evaluator was closed.")

    def close(self) -> None:
        self._closed = True
        self._server.close()
        with self._lock:
            for child in self._children:
                child.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _environment(gpu: str | None) -> dict[str, str]:
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    if runtime := newer_runtime():
        variables["LD_PRELOAD"] = str(runtime)  # A process has one libstdc++, and torch would bring the older.
    return variables | {
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        "LC_ALL": "C.UTF-8",
        "CUDA_VISIBLE_DEVICES": gpu or "",
        # Otherwise an import that asks whether there is a GPU starts CUDA, which a fork does not survive.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # Otherwise one side's idle OpenMP threads spin on into the other side's turn.
        "GOMP_SPINCOUNT": "10000",
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
