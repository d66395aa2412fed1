"""Messages between processes: pydantic models as JSON, so that reading one never runs code."""

import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar, overload

from pydantic import BaseModel, ValidationError

A = TypeVar("A", bound=BaseModel)
B = TypeVar("B", bound=BaseModel)
C = TypeVar("C", bound=BaseModel)

MAX_MESSAGE_BYTES = 64 << 20
_HEADER = struct.Struct("!I")


class ChannelClosed(Exception):
    """The other end is gone, or sent something that is not an expected message."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    @classmethod
    def from_fd(cls, fd: int) -> "Channel":
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: BaseModel, timeout: float | None = None) -> None:
        body = f"{type(message).__name__} {message.model_dump_json()}".encode()
        with _open():
            self.socket.settimeout(timeout)
            self.socket.sendall(_HEADER.pack(len(body)) + body, socket.MSG_NOSIGNAL)

    @overload
    def receive(self, expected: type[A], timeout: float | None = None) -> A: ...
    @overload
    def receive(self, expected: tuple[type[A], type[B]], timeout: float | None = None) -> A | B: ...
    @overload
    def receive(self, expected: tuple[type[A], type[B], type[C]], timeout: float | None = None) -> A | B | C: ...
    def receive(
        self, expected: type[BaseModel] | tuple[type[BaseModel], ...], timeout: float | None = None
    ) -> BaseModel:
        """The next message, which must be of an expected type. Raises `TimeoutError` after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        (size,) = _HEADER.unpack(self._read(_HEADER.size, deadline))
        if size > MAX_MESSAGE_BYTES:
            raise ChannelClosed("it sent an oversized message")
        name, _, body = self._read(size, deadline).partition(b" ")
        for kind in expected if isinstance(expected, tuple) else (expected,):
            if kind.__name__.encode() == name:
                with suppress(ValidationError):
                    return kind.model_validate_json(body)
        raise ChannelClosed("it sent an unexpected message")

    def send_fds(self, fds: Sequence[int]) -> None:
        with _open():
            socket.send_fds(self.socket, [b"\0"], fds)

    def receive_fds(self, count: int) -> list[int]:
        self.socket.settimeout(None)
        _, fds, _, _ = socket.recv_fds(self.socket, 1, count)
        if len(fds) != count:
            raise ChannelClosed("the connection was closed")
        return fds

    def close(self) -> None:
        """Lets go of this process's end; a copy handed to another process stays open."""
        self.socket.close()

    def _read(self, size: int, deadline: float | None) -> bytes:
        data = bytearray()
        with _open():
            while len(data) < size:
                self.socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-6))
                if not (chunk := self.socket.recv(min(size - len(data), 1 << 20))):
                    raise ChannelClosed("the connection was closed")
                data += chunk
        return bytes(data)


@contextmanager
def _open() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise error if isinstance(error, TimeoutError) else ChannelClosed(str(error)) from None


def readable(fds: Sequence[int], timeout: float) -> list[int]:
    """Those that have data or were closed. Unlike `select`, it takes descriptors above 1023."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(timeout * 1000)]
