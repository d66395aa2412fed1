"""The Ray actor. This file is sent by value and imports kernelagent late, so it can tell that a node lacks it."""

import hashlib
import importlib
import socket
from collections.abc import Iterator
from pathlib import Path

import ray


class Actor:
    def identify(self) -> tuple[str, str, str | None]:
        """The node's id, its name for people, and its `code_digest`."""
        name = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        return ray.get_runtime_context().get_node_id(), name, code_digest()

    def open(self, request: str) -> str:
        from kernelagent.sandbox.devices.cluster.node import Node

        self._node = Node()
        return self._node.open(request)

    def answer(self, request: str) -> Iterator[str]:
        yield from self._node.answer(request)


def code_digest() -> str | None:
    """Of the code that gives verdicts, since two checkouts may share a version number. None: it is not installed."""
    try:
        package = importlib.import_module("kernelagent")
    except ImportError:
        return None
    if package.__file__ is None:  # Only a folder of that name.
        return None
    home, digest = Path(package.__file__).parent, hashlib.sha256()
    patterns = ("sandbox/**/*.py", "sandbox/**/*.h", "schema/*.py", "tasks/files.py")
    for path in sorted(path for pattern in patterns for path in home.glob(pattern)):
        digest.update(f"{path.relative_to(home)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]
