"""The main process's side of building: the cache, the queue for cores, and the time limit."""

import functools
import hashlib
import os
import shutil
import stat
import sys
import threading
from pathlib import Path

from kernelagent.errors import MachineError
from kernelagent.sandbox.build.cache import Cache
from kernelagent.sandbox.build.job import LIBRARY, Compiled, Job
from kernelagent.sandbox.build.request import BuildFailure, BuildRequest, Built
from kernelagent.sandbox.build.toolchain import Toolchain, find_toolchain
from kernelagent.sandbox.confinement.policy import GIB, Policy, host_memory
from kernelagent.sandbox.processes.channel import ChannelClosed
from kernelagent.sandbox.processes.warm import Warm

_COMPILER = "kernelagent.sandbox.build.compiler:serve"


class Builder:
    """Safe to call from several threads, and beside other processes that use the same cache."""

    def __init__(self, warm: Warm, capability: str | None, cache: Path, *, limit: float = 600) -> None:
        """`capability` is like "9.0", or None on the CPU. `limit` is in seconds, for one build."""
        self._warm, self._capability, self._limit = warm, capability, limit
        self._libraries = Cache(cache / "builds", GIB)
        self._slots = threading.Semaphore(max(1, min(len(os.sched_getaffinity(0)), host_memory() // (4 * GIB))))

    @functools.cached_property
    def toolchain(self) -> Toolchain:
        return find_toolchain()

    def warm_up(self) -> None:
        self.toolchain.require(cuda=self._capability is not None)

    def build(self, request: BuildRequest, *, stock: bool = False) -> Built | BuildFailure:
        self.toolchain.require(cuda=self._capability is not None)
        key = self._key(request.digest, self._capability, stock)
        try:
            entry = self._libraries.find(key) or self._compile(request, key)
            if isinstance(entry, BuildFailure):
                return entry
            library = next(entry.iterdir())
        except OSError as error:
            raise MachineError(
                f"Cannot use the build cache: {error}. Set KERNELAGENT_CACHE to another folder."
            ) from None
        method = "fast" if library.stem == "fast" else "stock"
        return Built(
            library=library, module_name=request.name, is_python_module=request.is_python_module, method=method
        )

    def _compile(self, request: BuildRequest, key: str) -> Path | BuildFailure:
        tools = self.toolchain
        policy = Policy(read=[tools.cuda_home] if tools.cuda_home else [])
        with self._slots, self._warm.spawn(_COMPILER, policy) as child:
            try:
                child.channel.send(Job(request=request, toolchain=tools, capability=self._capability))
                answer = child.channel.receive((Compiled, BuildFailure), self._limit)
            except TimeoutError:
                return BuildFailure(status="timeout", message=f"The build ran past its limit of {self._limit:g} s.")
            except ChannelClosed:
                raise MachineError(f"A compiler {child.ending()}") from None
            if isinstance(answer, BuildFailure):
                return answer
            with self._libraries.writing(key) as entry:
                _copy_plain(child.scratch / LIBRARY, entry / f"{answer.method}.so")
        return self._libraries.folder / key

    def _key(self, *parts: object) -> str:
        text = repr((parts, self.toolchain.model_dump_json(), sys.version))
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def _copy_plain(source: Path, target: Path) -> None:
    with os.fdopen(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError("not a plain file")
        with target.open("wb") as copy:
            shutil.copyfileobj(file, copy)
