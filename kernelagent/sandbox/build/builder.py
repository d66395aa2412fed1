"""The main process's side of building: the caches, the queue for cores, and the time limit."""

import functools
import hashlib
import logging
import os
import platform
import shutil
import stat
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from kernelagent.errors import MachineError
from kernelagent.sandbox.build import flags
from kernelagent.sandbox.build.cache import Cache
from kernelagent.sandbox.build.job import HEADER, INCLUDE, LIBRARY, Compiled, HeaderJob, Job
from kernelagent.sandbox.build.request import BuildFailure, BuildRequest, Built, Method
from kernelagent.sandbox.build.tokens import Unsupported
from kernelagent.sandbox.isolation.confinement.cgroups import host_cores, host_memory
from kernelagent.sandbox.isolation.confinement.policy import GIB, Policy
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed
from kernelagent.sandbox.isolation.processes.warm import Child, Warm
from kernelagent.sandbox.toolchain import Toolchain, find_toolchain

_COMPILER = "kernelagent.sandbox.build.compiler:serve"
_HEADER_SECONDS = 900
_log = logging.getLogger(__name__)


class Builder:
    """Safe to call from several threads, and beside other processes that use the same cache."""

    def __init__(self, warm: Warm, capability: str | None, cache: Path, *, limit: float = 600) -> None:
        """`capability` is like "9.0", or None on the CPU. `limit` is in seconds, for one build."""
        self._warm, self._capability, self._limit = warm, capability, limit
        self._libraries, self._headers = Cache(cache / "builds", GIB), Cache(cache / "headers", 2 * GIB)
        self._slots = threading.Semaphore(max(1, min(host_cores(), host_memory() // (4 * GIB))))

    @functools.cached_property
    def toolchain(self) -> Toolchain:
        return find_toolchain()

    def require_tools(self) -> None:
        self.toolchain.require(cuda=self._capability is not None)

    def warm_up(self) -> None:
        """Precompiles the headers for the examples' flags. Other flags get theirs when they are first used."""
        self.require_tools()
        with _cache_errors():
            self._precompiled([(), ("-O2",)] if self._capability else [("-O2", "-fopenmp")])

    def build(self, request: BuildRequest, *, stock: bool = False) -> Built | BuildFailure:
        self.require_tools()
        if request.with_cuda and self.toolchain.nvcc is None:
            return BuildFailure(message="There is no CUDA here. Write C++ in cpp_sources, and leave out cuda_sources.")
        tools = self.toolchain.model_dump_json(), os.environ.get("CC"), _digest_of(INCLUDE.parent)
        key = _key(request.digest, self._capability, stock, tools)
        with _cache_errors():
            entry = self._libraries.find(key) or self._compile(request, key, stock)
            if isinstance(entry, BuildFailure):
                return entry
            method: Method = "fast" if (entry / "fast.so").exists() else "stock"
        library = entry / f"{method}.so"
        return Built(
            library=library, module_name=request.name, is_python_module=request.is_python_module, method=method
        )

    def _compile(self, request: BuildRequest, key: str, stock: bool) -> Path | BuildFailure:
        headers = None if stock else self._headers_for(request)
        job = Job(request=request, toolchain=self.toolchain, capability=self._capability, headers=headers)
        with self._compiler(list((headers or {}).values())) as child:
            answer = _ask(child, job, self._limit)
            if isinstance(answer, BuildFailure):
                return answer
            if not (library := _opened(child.scratch / LIBRARY)):
                return BuildFailure(message="The build left no library. Check extra_ldflags.")
            _log.debug("%s took the %s path. %s", request.name, answer.method, answer.reason)
            with library, self._libraries.writing(key) as entry, (entry / f"{answer.method}.so").open("wb") as copy:
                shutil.copyfileobj(library, copy)
                # A kill leaves no half of an entry, and neither should a power cut.
                copy.flush()
                os.fsync(copy)
        return self._libraries.folder / key

    def _headers_for(self, request: BuildRequest) -> dict[str, Path] | None:
        try:
            own = flags.read(request)
        except Unsupported as reason:
            _log.debug("%s: %s", request.name, reason)
            return None
        needed = [own.main] if request.cuda_source is None else [own.main, own.host]
        return self._precompiled(sorted(set(map(flags.of_header, needed))))

    def _precompiled(self, variants: list[tuple[str, ...]]) -> dict[str, Path] | None:
        with ThreadPoolExecutor() as pool:
            folders = list(pool.map(self._header, variants))
        found = {" ".join(variant): folder for variant, folder in zip(variants, folders, strict=True) if folder}
        return found if len(found) == len(variants) else None

    def _header(self, variant: tuple[str, ...]) -> Path | None:
        """None if g++ refuses the flags or the headers. A stock build will then say why, or work."""
        tools = self.toolchain.model_dump_json(include={"cxx", "cxx_version", "torch_home", "torch_version"})
        key = _key(variant, tools, (INCLUDE / HEADER).read_text(), _digest_of(INCLUDE / "lean"))
        with self._headers.lock(key):
            if folder := self._headers.find(key):
                return folder
            with self._compiler([]) as child:
                answer = _ask(child, HeaderJob(flags=variant, toolchain=self.toolchain), _HEADER_SECONDS)
                if isinstance(answer, BuildFailure):
                    _log.debug("No precompiled header for %s: %s", variant, answer.message)
                    return None
                with self._headers.writing(key) as entry:
                    shutil.copyfile(INCLUDE / HEADER, entry / HEADER)
                    shutil.copyfile(child.scratch / f"{HEADER}.gch", entry / f"{HEADER}.gch")
        return self._headers.folder / key

    @contextmanager
    def _compiler(self, readable: list[Path]) -> Iterator[Child]:
        tools = self.toolchain
        programs = [*tools.readable, *([tools.ninja] if tools.ninja else [])]
        # Only for a GPU do builds run while other candidates are timed.
        policy = Policy(read=[*readable, *programs], background=self._capability is not None)
        with self._slots, self._warm.spawn(_COMPILER, policy) as child:
            yield child


def _key(*parts: object) -> str:
    return hashlib.sha256(repr((parts, sys.version, _processor())).encode()).hexdigest()[:32]


def _ask(child: Child, job: Job | HeaderJob, limit: float) -> Compiled | BuildFailure:
    try:
        child.channel.send(job, limit)
        return child.channel.receive((Compiled, BuildFailure), limit)
    except TimeoutError:
        return BuildFailure(status="timeout", message=f"The build ran past its limit of {limit:g} s.")
    except ChannelClosed:
        ending = child.ending()
    if ending.over_limit:
        return BuildFailure(message=f"The compiler {ending}")
    raise MachineError(f"A compiler {ending}")


@contextmanager
def _cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(f"Cannot use the build cache: {error}. Set KERNELAGENT_CACHE to another folder.") from None


def _opened(path: Path) -> IO[bytes] | None:
    """A candidate's flags can run commands, so the file may turn into a link or a pipe at any moment."""
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    return None


@functools.cache
def _digest_of(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def _processor() -> str:
    """What -march=native means here, since machines may share a cache."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return repr([platform.machine(), *(line for line in lines if line.startswith(("model name", "flags", "Features")))])
