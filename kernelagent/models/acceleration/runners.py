"""A confined process for each way to run the workload. They compile side by side, and are timed alone."""

import hashlib
import itertools
import math
import os
import random
import statistics
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel

from kernelagent.models.workload import messages as m
from kernelagent.sandbox.devices.gpus import Gpu, busy_notes
from kernelagent.sandbox.devices.lease import lease
from kernelagent.sandbox.isolation.confinement import layers
from kernelagent.sandbox.isolation.confinement.cgroups import host_cores, host_memory
from kernelagent.sandbox.isolation.confinement.policy import GIB, Policy
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed
from kernelagent.sandbox.isolation.processes.warm import Warm
from kernelagent.sandbox.toolchain import find_toolchain
from kernelagent.schema.settings import cache_folder
from kernelagent.schema.workload import Setting, Timed

Answer = TypeVar("Answer", bound=BaseModel)

_LOAD_SECONDS = 3600
_ROUNDS, _FEWEST_ROUNDS, _MS_FOR_EACH, _MS_A_TURN = 24, 5, 6000, 25
_FAR_BEHIND = 1.5
_OWN_VARIABLES = ("CUDA_VISIBLE", "LD_", "PYTHON", "TMP", "TRITON_", "TORCHINDUCTOR_", "TORCH_EXTENSIONS")


class Failed(Exception):
    """Why one way to run the workload does not work."""


class Way(NamedTuple):
    setting: Setting
    export: Path | None = None
    pretend: bool = False


class Runner:
    def __init__(self, warm: Warm, way: Way, order: m.Load) -> None:
        self.way, self.error, self.trains = way, "", order.workload.trains
        self.times: list[float] = []
        """Of the last measurement, one for each round."""
        self.peak_bytes: int | None = None
        self.compared: m.Compared | None = None
        self._child = warm.spawn("kernelagent.models.workload.serve:serve", order.policy)
        self._order = order

    def load(self) -> None:
        self.ask(self._order, m.Done)

    def ask(self, request: BaseModel, kind: type[Answer], seconds: float = _LOAD_SECONDS) -> Answer:
        if not self.error:
            try:
                self._child.channel.send(request)
                if not isinstance(answer := self._child.channel.receive((kind, m.Failure), seconds), m.Failure):
                    return answer
                self.error = answer.message
            except ChannelClosed:
                self.error = f"Its process {self._child.ending().cause}."
            except TimeoutError:
                self.error = f"It ran for more than {seconds:.0f} s."
            self.times = []
            self.close()
        raise Failed(self.error)

    def take_turn(self) -> None:
        known = self.times[-1] if self.times else None
        request = m.Time(runs=math.ceil(_MS_A_TURN / known) if known else 1)
        self.times.append(statistics.median(self.ask(request, m.Times, 60 + (known or 1e5) / 50).ms))

    @property
    def ms(self) -> float:
        return statistics.median(self.times) if self.times else math.inf

    @property
    def timed(self) -> Timed:
        time_ms, error = self.ms if self.times else None, self.error or None
        return Timed(**dict(self.way.setting), time_ms=time_ms, peak_bytes=self.peak_bytes, error=error)

    def close(self) -> None:
        self._child.close()


class Runners:
    def __init__(self, workload: m.Workload, gpu: Gpu | None, *, confined: bool) -> None:
        layers.require_all(confined=confined)
        self._workload, self._gpu, self._confined, self._stack = workload, gpu, confined, ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="kernelagent-")))
        """All may read it. It is for exports, and for the plain model's outputs."""
        self._warm = self._stack.enter_context(Warm(gpu.uuid if gpu else None, confined=confined))
        self._held: list[Runner] = []
        self.trains = workload.trains
        each = 1.5 * workload.peak_bytes + 2 * GIB
        room = min(0.8 * gpu.memory_bytes / each, host_memory() / (6 * GIB)) if gpu else 0.7 * host_memory() / each
        self._at_once = max(1, int(room))

    def hold(self, ways: Sequence[Way]) -> list[Runner]:
        """Other ways stay loaded as far as there is room. One that fails to load has an `error`."""
        others = [runner for runner in reversed(self._held) if runner.way not in ways]
        for runner in others[self._at_once - len(ways) :]:
            self.drop(runner)
        due = [way for way in ways if all(runner.way != way for runner in self._held)]
        new = [Runner(self._warm, way, self._order(way, len(due))) for way in due]
        self._held += new
        pool = ThreadPoolExecutor(host_cores())
        try:
            list(pool.map(_unless_failed, [runner.load for runner in new]))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [next(runner for runner in self._held if runner.way == way) for way in ways]

    def load_ahead(self, ways: Sequence[Way]) -> None:
        """Those that will probably be wanted, as far as there are cores to spare."""
        self.hold(
            [way for index, way in enumerate(ways) if way not in ways[:index]][: min(self._at_once, host_cores() // 2)]
        )

    def drop(self, runner: Runner) -> None:
        runner.close()
        self._held.remove(runner)

    def measure(self, ways: Sequence[Way], outputs: Path | None = None, *, timed: bool = True) -> list[Runner]:
        """In turns, as far as they fit the device together. Those with kernels are compared with `outputs`."""
        measured: list[Runner] = []
        for start in range(0, len(ways), self._at_once):
            measured += (runners := self.hold(ways[start : start + self._at_once]))
            with self.lease():
                for runner in runners:
                    _unless_failed(_look_at, runner, outputs)
                if timed:
                    _take_turns(runners)
        return measured

    def lease(self) -> AbstractContextManager[None]:
        return lease(self._gpu.uuid if self._gpu else "cpu", threading.Event())

    def busy_notes(self) -> list[str]:
        return busy_notes(self._gpu)

    def _order(self, way: Way, beside: int) -> m.Load:
        workload = self._workload
        # A kernel could spoil what it may write, so the processes that have none keep a cache of their own.
        name = hashlib.sha256(bytes(workload.file)).hexdigest()[:24] + ("-patched" if way.export else "")
        (cache := cache_folder() / "compile" / name).mkdir(parents=True, exist_ok=True)
        cache.touch()
        variables = {
            x: os.environ[x] for x in workload.variables if x in os.environ and not x.startswith(_OWN_VARIABLES)
        }
        variables |= {
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            "TRITON_HOME": str(cache),
            "TORCHINDUCTOR_COMPILE_THREADS": str(min(8, max(1, host_cores() // beside)) if self._gpu else 1),
            "HF_HUB_OFFLINE": "1",
            "HF_TOKEN_PATH": os.devnull,
        }
        policy = Policy(
            gpu=self._gpu is not None,
            read=[*find_toolchain().readable, *workload.files, self.folder],
            listed=workload.listed,
            write=[cache, *[self.folder] * (way.export is None)],
            confine=False,
        )
        return m.Load(workload=workload, variables=variables, policy=policy, confined=self._confined, **way._asdict())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def _unless_failed(work: Any, *arguments: Any) -> None:
    try:
        work(*arguments)
    except Failed:
        return


def _look_at(runner: Runner, outputs: Path | None) -> None:
    runner.peak_bytes = runner.peak_bytes or runner.ask(m.Weigh(), m.Weighed).peak_bytes
    if outputs and runner.way.export and not runner.compared:
        runner.compared = runner.ask(m.Compare(file=outputs), m.Compared)


def _take_turns(runners: list[Runner]) -> None:
    """Each round is in a new order. The first is a warm-up."""
    for runner in runners:
        runner.times = []
    for number in itertools.count():
        for runner in random.sample(runners, len(runners)):
            _unless_failed(runner.take_turn)
            del runner.times[: number == 1]
        fastest = min(runner.ms for runner in runners)
        if number >= _FEWEST_ROUNDS and (number >= _ROUNDS or number * fastest > _MS_FOR_EACH):
            return
        if number >= _FEWEST_ROUNDS and runners[2:]:
            runners = [runner for runner in runners if runner.ms <= _FAR_BEHIND * fastest]
