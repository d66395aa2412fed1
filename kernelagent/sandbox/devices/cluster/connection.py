"""The main process's handle on the relay."""

import importlib.util
import os
import re
import socket
import tempfile
import threading
from contextlib import closing

from kernelagent.errors import MachineError, UsageError
from kernelagent.sandbox.devices.cluster.messages import Answer, Call, Member, Open
from kernelagent.sandbox.devices.pool import MemberLost
from kernelagent.sandbox.evaluator import OnStage
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.isolation.processes.interpreter import start_interpreter, tail

_RELAY = "kernelagent.sandbox.devices.cluster.relay"
_KNOCK_SECONDS = 10
_CONNECT_SECONDS = 45
_INHERITED = ["PATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR", "PYTHONUSERBASE"]


class Connection:
    def __init__(self, address: str) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UsageError("--ray needs Ray, which is not installed. In the clone, run: pip install '.[ray]'")
        self.address = os.environ.get("RAY_ADDRESS") or address if address == "auto" else address
        if self.address != "auto":
            _knock(self.address)
        self._lock, self._closed = threading.Lock(), False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
        variables = {name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("RAY_")}
        variables["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # Or under `uv run` Ray uploads the working directory.
        self._process, self._control = start_interpreter(_RELAY, variables, self._output)

    def join(self, request: Open) -> list[Member]:
        try:
            self._control.send(request)
            self._control.receive(Answer, _CONNECT_SECONDS).value()  # Ray has taken the relay as a driver.
            return [Member.model_validate(each) for each in self._control.receive(Answer).value()]
        except TimeoutError:
            raise MachineError(
                f"The Ray cluster at {self.address} did not take this job in {_CONNECT_SECONDS} s. "
                "Run kernelagent on one of the cluster's nodes, where `ray status` works."
            ) from None
        except ChannelClosed:
            raise self._broken() from None

    def call(self, call: Call, on_stage: OnStage | None = None) -> object:
        """Each call has a socket of its own, so that any number can be under way."""
        ours, theirs = socket.socketpair()
        with closing(Channel(ours)) as channel:
            try:
                with theirs, self._lock:
                    self._control.send_fds([theirs.fileno()])
                channel.send(call)
                while (answer := channel.receive(Answer)).stage:
                    if on_stage:
                        on_stage(answer.stage)
            except ChannelClosed:
                raise self._broken() from None
        return answer.value()

    def close(self) -> None:
        """Ray ends a dead driver's actors, and their processes follow."""
        self._closed = True
        self._process.kill()
        with self._lock, self._process:
            self._control.close()
            self._output.close()

    def _broken(self) -> MachineError:
        with self._lock:
            if self._closed:
                return MachineError("The evaluator was closed.")
            last = tail(self._output.fileno()).rpartition("\n")[2][:400]
        return MemberLost(f"The connection to the Ray cluster at {self.address} ended. Ray's last output: {last}")


def _knock(address: str) -> None:
    """Ray would try a dead address for many minutes, and take `local` as an order to start a cluster."""
    if not (match := re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", address)) or int(match[2]) > 65535:
        raise UsageError(
            f"--ray takes auto, or the head's HOST:PORT (usually port 6379), not {address!r}. "
            "Run kernelagent on one of the cluster's nodes: Ray Client's ray:// is not supported."
        )
    try:
        socket.create_connection((match[1].strip("[]"), int(match[2])), _KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise MachineError(
            f"Cannot reach the Ray cluster at {address}: {error}. Check the address, and `ray status` on the head."
        ) from None
