"""The Ray actor. This file is sent by value and imports kernelagent late, so it can tell that a node lacks it."""

import hashlib
import importlib
import os
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import ray


class Actor:
    """One device of a node: a `LocalEvaluator` that takes and gives JSON."""

    def identify(self) -> tuple[str, str, str | None]:
        """The node's id, its name for people, and its `code_digest`."""
        name = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        return ray.get_runtime_context().get_node_id(), name, code_digest()

    def open(self, request: str, threads: int) -> str:
        from kernelagent.sandbox.devices.cluster.messages import Answer, Member, Open
        from kernelagent.sandbox.devices.local import LocalEvaluator

        def member() -> Member:
            terms = Open.model_validate_json(request)
            self._local = LocalEvaluator(terms.device, terms.settings, confined=terms.confined, sharing=terms.sharing)
            return Member(machine=self._local.machine, capacity=self._local.capacity, slots=self._local.slots)

        # Ray sets it to 1 for an actor that reserves no CPU, which would handicap the baselines.
        os.environ["OMP_NUM_THREADS"] = str(threads)
        return Answer.of(member).model_dump_json()

    def answer(self, request: str) -> Iterator[str]:
        from kernelagent.sandbox.devices.cluster.messages import Answer, Call

        call, answers = Call.model_validate_json(request), SimpleQueue[Answer | None]()
        method = partial(getattr(self._local, call.method), call.task, **call.arguments, **call.options)
        if call.method == "evaluate":
            method = partial(method, on_stage=lambda stage: answers.put(Answer(stage=stage)))
        with ThreadPoolExecutor(1) as thread:
            last = thread.submit(Answer.of, method)
            last.add_done_callback(lambda _: answers.put(None))
            yield from (answer.model_dump_json() for answer in iter(answers.get, None))
            yield last.result().model_dump_json()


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
