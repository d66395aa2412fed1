"""The main process's end of one task's judge, which is started again whenever it is lost."""

import shutil
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path

from kernelagent.errors import MachineError
from kernelagent.sandbox.evaluator import OnStage
from kernelagent.sandbox.harness.protocol import (
    Autotune,
    Begin,
    Job,
    Judge,
    Lease,
    NeedsBuild,
    Prepare,
    Prepared,
    Progress,
    Ruling,
    TraceBaseline,
    Trying,
)
from kernelagent.sandbox.isolation.confinement.cgroups import host_memory
from kernelagent.sandbox.isolation.confinement.policy import GIB, Limits, Policy
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed, readable
from kernelagent.sandbox.isolation.processes.warm import Child, Warm
from kernelagent.schema.baselines import BASELINES
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.profile import Rates, Size, Trace
from kernelagent.schema.settings import UserData, cache_folder
from kernelagent.schema.verdict import Verdict

_IMPORT_SECONDS, _COMPILE_SECONDS = 120, 900
_COMPILE_CACHES = 32


class JudgeHandle:
    """Its methods that touch the device are called under the device's lease."""

    def __init__(self, warm: Warm, job: Job, toolkit: list[Path], data: UserData) -> None:
        self.job = job
        self.prepared: Prepared | None = None
        self.in_use = threading.Lock()
        """Held while the judge prepares the task, autotunes or holds a trial. It is taken before the lease."""
        self._is_released = False
        self._warm, self._toolkit, self._data = warm, toolkit, data
        self._private = [path for path in (data.weights, data.inputs) if path]
        self._child: Child | None = None
        self._lost: dict[str, str] = {}
        self._lost_in_a_trial = False

    def launch(self, *, import_compiler: bool = False) -> Child:
        """Starts the process, which leaves the device alone until `start`."""
        self.close()
        cache = _compile_cache(self.job)
        policy = Policy(
            gpu=self.job.kind == "cuda",
            read=self._toolkit + self._private,
            write=[cache] if cache else [],
            limits=Limits(file_bytes=max(host_memory(), 2 * GIB)),  # On the CPU, the shared buffer is a file.
        )
        child = self._child = self._warm.spawn("kernelagent.sandbox.judge.serve:serve", policy)
        with suppress(ChannelClosed, TimeoutError):  # `start` will find out.
            child.channel.send(Begin(compile_cache=cache, import_compiler=import_compiler))
            child.channel.receive(Trying, _IMPORT_SECONDS)
        return child

    def start(self, rates: Rates | None = None) -> Prepared:
        """Qualifies the task. A step that takes the judge down is left out by the next one."""
        while True:
            child = self._child if self._child and self.is_alive else self.launch()
            request = Prepare(
                job=self.job, lost=self._lost, rates=rates, data=self._data, cautious=self._lost_in_a_trial
            )
            prepared = self._await_preparation(child, request)
            if not prepared or prepared.preparation.refusal:
                self.close()
            if prepared:
                return prepared

    def autotune(self, lease: Callable[[], AbstractContextManager[None]]) -> Prepared:
        """Takes the lease for itself. A baseline that takes the judge down is left out by the next one."""
        with ExitStack() as held:

            def set_lease(wanted: bool) -> None:
                held.close()
                if wanted:
                    held.enter_context(lease())

            while True:
                set_lease(True)
                self._require_unreleased()
                if not self.is_alive and (prepared := self.start()).preparation.refusal:
                    return prepared
                assert self._child is not None
                outcome = self._await_preparation(self._child, Autotune(lost=self._lost), set_lease)
                if not outcome or outcome.preparation.refusal:
                    self.close()
                if outcome:
                    return outcome

    def rule(self, workers: list[Child], order: Judge, on_stage: OnStage) -> Ruling | NeedsBuild:
        """`workers` are the candidate's, and then any rival's."""
        if refusal := self._revive():
            return _our_fault(f"The task no longer qualifies. {refusal}")
        assert self._child is not None
        channel = self._child.channel
        try:
            channel.send(order)
            channel.send_fds([end.fileno() for worker in workers for end in (worker.channel, worker.pause_line)])
            while True:
                answer = channel.receive((Progress, Ruling, NeedsBuild), self._longest_trial)
                if isinstance(answer, Ruling | NeedsBuild):
                    return answer
                on_stage(answer.stage)
        except (ChannelClosed, TimeoutError):
            ruling = _our_fault(f"The judge {self._ending(self._child)}")
            self._lost_in_a_trial = True
            self.close()
            return ruling
        except BaseException:
            self.close()  # Interrupted in mid-trial, its next answer would be this candidate's.
            raise

    def trace(self, baseline: str, size: Size) -> Trace:
        """Another process would take seconds to load the compiled kernels. It is this judge's last act."""
        if refusal := self._revive():
            return Trace(size=size, notes=[f"The kernels could not be traced: {refusal[:300]}"])
        assert self._child is not None
        try:
            self._child.channel.send(TraceBaseline(name=baseline, size=size))
            return self._child.channel.receive(Trace, 30 + self.job.settings.timeout)
        except (ChannelClosed, TimeoutError):
            return Trace(
                size=size, notes=[f"The kernels could not be traced: the judge {self._ending(self._child):.300}"]
            )
        finally:
            self.close()

    def _revive(self) -> str | None:
        """Starts a judge that is as the last one was, if that has ended. Returns any refusal."""
        if self.is_alive:
            return None
        was_autotuned = self.prepared and self.prepared.preparation.autotuned
        return (self.autotune(nullcontext) if was_autotuned else self.start()).preparation.refusal

    def release(self) -> None:
        """For good. An autotuning that is under way is ended, but not waited for, since it may wait for the lease."""
        self._is_released = True
        if not self.in_use.locked():
            self.close()
        elif child := self._child:
            child.kill()

    def _require_unreleased(self) -> None:
        if self._is_released:
            self.close()
            raise MachineError("The task was released.")

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    @property
    def is_alive(self) -> bool:
        """Ask it only of a judge that is not in use, or from the call that uses it."""
        return self._child is not None and not readable([self._child.channel.fileno()], 0)

    @property
    def _longest_trial(self) -> float:
        """A candidate gets its timeout anew for each size, and for each of the user's calls."""
        facts = self.prepared.preparation if self.prepared else Preparation()
        sizes = 50 + 12 * len(facts.sizes) if facts.sizes else 0
        return 600 + (16 + sizes + 2 * facts.user_inputs) * self.job.settings.timeout

    def _ending(self, child: Child) -> str:
        """Without its last output, if that could show the user's tensors."""
        return child.ending().cause if self._private else str(child.ending())

    def _await_preparation(
        self, child: Child, request: Prepare | Autotune, set_lease: Callable[[bool], None] = lambda _: None
    ) -> Prepared | None:
        """None if the judge was lost to a step that the task can do without."""
        step, limit = None, 0.0
        try:
            child.channel.send(request)
            while True:
                compiles = step and step in BASELINES and BASELINES[step].method.backend
                limit = _COMPILE_SECONDS if compiles else max(2 * self.job.settings.timeout, 20)
                message = child.channel.receive((Trying, Lease, Prepared), limit)
                if isinstance(message, Prepared):
                    return message
                if isinstance(message, Lease):
                    set_lease(message.held)
                    child.channel.send(message)
                else:
                    step = message.step
        except TimeoutError:
            cause = f"ran for more than {limit:g} s; raise --timeout if it needs that long"
            over_limit = True
        except ChannelClosed:
            cause, over_limit = self._ending(child), child.ending().over_limit
        self._warm.require_open()
        self._require_unreleased()
        if step is None or step in self._lost or len(self._lost) > 24:
            return Prepared(preparation=Preparation(refusal=f"The process that ran {self.job.task.filename} {cause}"))
        self._lost[step] = f"it {cause}" if over_limit else "it takes the reference's process down"
        return None


def _our_fault(message: str) -> Ruling:
    return Ruling(verdict=Verdict(status="harness_error", message=message))


def _compile_cache(job: Job) -> Path | None:
    """One for each task, so that an untrusted task can spoil only its own. The least recently used are dropped."""
    if job.settings.baseline == "eager":
        return None
    folder = cache_folder() / "compile" / job.task.digest[:32]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        folder.touch()
        for old in sorted(folder.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_COMPILE_CACHES]:
            shutil.rmtree(old, ignore_errors=True)
        return folder
    return None
