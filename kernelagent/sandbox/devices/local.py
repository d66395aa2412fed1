"""The evaluator for one device of this machine."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Self, Unpack

from kernelagent.errors import MachineError, TaskError
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.devices import gpus, known_good, sanitizer, user_paths
from kernelagent.sandbox.devices.candidate_builds import MAX_BUILDS, CandidateBuilds, side_by_side
from kernelagent.sandbox.devices.judge_handle import JudgeHandle
from kernelagent.sandbox.devices.lease import lease
from kernelagent.sandbox.devices.tools import Tools
from kernelagent.sandbox.devices.tracer import Tracer, trace_eager
from kernelagent.sandbox.evaluator import OnStage, Options
from kernelagent.sandbox.harness.protocol import Failed, Job, Judge, Kind, NeedsBuild, Ruling
from kernelagent.sandbox.isolation.confinement import layers
from kernelagent.sandbox.isolation.confinement.cgroups import host_cores, host_memory
from kernelagent.sandbox.isolation.confinement.policy import GIB, Limits, Policy
from kernelagent.sandbox.isolation.processes.channel import ChannelClosed
from kernelagent.sandbox.isolation.processes.warm import Warm
from kernelagent.schema.baselines import BASELINES
from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.profile import Rates, Trace
from kernelagent.schema.settings import JudgeSettings, UserData, cache_folder
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict
from kernelagent.tasks.files import MAX_SOURCE_BYTES

# An idle judge: its process takes about 0.5 GiB and so does its CUDA context. The rest is an allowance for weights.
_JUDGE_HOST_BYTES = GIB
_JUDGE_DEVICE_BYTES = 3 * GIB // 2


class LocalEvaluator:
    def __init__(
        self,
        device: str,
        settings: JudgeSettings,
        *,
        confined: bool = True,
        sharing: int = 1,
        data: UserData | None = None,
    ) -> None:
        """`sharing` is how many evaluators, this one included, divide the host's memory and cores."""
        self._sharing, self._data = sharing, user_paths.located(data or UserData())
        layers.require_all(confined=confined)
        self._settings, self._gpu = settings, gpus.choose(device)
        self._kind: Kind = "cuda" if self._gpu else "cpu"
        self._warm = Warm(self._gpu.uuid if self._gpu else None, confined=confined)
        capability = self._gpu.capability if self._gpu else None
        self._builder = Builder(self._warm, capability, cache_folder())
        self._judges: dict[str, JudgeHandle] = {}
        self._rates: Rates | None = None
        """Measured by the first judge that had the device to itself."""
        self._autotuning = threading.Semaphore(self.slots)
        self._lock, self._closed = threading.Lock(), threading.Event()

    @cached_property
    def machine(self) -> Machine:
        entry = f"kernelagent.sandbox.harness.machine:serve_{self._kind}"
        with self._warm.spawn(entry, Policy(gpu=self._kind == "cuda", confine=False)) as child:
            try:
                answer = child.channel.receive((Machine, Failed), 300)
            except (ChannelClosed, TimeoutError):
                raise MachineError(f"The process that looks at the device {child.ending()}") from None
        if isinstance(answer, Failed):
            raise MachineError(
                f"PyTorch cannot use the GPU: {answer.message.strip()} "
                "Install a build of torch that suits the driver, or pass --device cpu."
            )
        return answer.model_copy(update={"driver": self._gpu.driver if self._gpu else None})

    @property
    def slots(self) -> int:
        """On the CPU, one candidate's compiler would disturb another's clock."""
        return max(2, host_cores() // (2 * self._sharing)) if self._gpu else 1

    @property
    def devices(self) -> int:
        return 1

    @property
    def capacity(self) -> int:
        """Idle judges get half of the host's memory and a quarter of the GPU's. The rest is for the one at work."""
        on_host = host_memory() // (2 * self._sharing) // _JUDGE_HOST_BYTES
        on_device = self._gpu.memory_bytes // 4 // _JUDGE_DEVICE_BYTES if self._gpu else on_host
        return max(1, min(on_host, on_device))

    def machine_for(self, task: Task) -> Machine:
        return self.machine

    def prepare(self, task: Task) -> Preparation:
        judge = self._judge(task)
        if judge.prepared:
            return judge.prepared.preparation
        with judge.in_use:
            if judge.prepared is None:
                _ = self.machine
                # The import takes seconds, for which a GPU need not wait. On a CPU it would disturb another's clock.
                judge.launch(import_compiler=bool(self._gpu) and judge.job.settings.baseline != "eager")
                with self._lease():
                    busy = gpus.busy_notes(self._gpu)
                    prepared = judge.start(self._rates)
                if (profile := prepared.preparation.profile) and not busy:
                    self._rates = profile.rates
                prepared.preparation.notes += busy
                prepared.preparation.disturbed = bool(busy)
                judge.prepared = prepared
        return judge.prepared.preparation

    def autotune(self, task: Task, *, wait: bool = True) -> Preparation:
        preparation, judge = self.prepare(task), self._judge(task)
        if preparation.refusal or judge.job.settings.baseline != "best":
            return preparation
        if wait:
            self._autotune(judge)
            return self.prepare(task)
        _in_background(partial(self._autotune, judge))
        return preparation

    def _autotune(self, judge: JudgeHandle) -> None:
        with judge.in_use:
            known = judge.prepared.preparation if judge.prepared else None
            if known and not known.refusal and not (known.autotuned and judge.is_alive):
                with self._autotuning:
                    judge.prepared = judge.autotune(self._lease)

    def evaluate(
        self, task: Task, source: str, seed: int, *, on_stage: OnStage | None = None, **options: Unpack[Options]
    ) -> Verdict:
        if len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
            return Verdict(status="rejected", message=f"The file is larger than {MAX_SOURCE_BYTES >> 20} MiB.")
        if refusal := self.prepare(task).refusal:
            raise TaskError(refusal)
        judge, on_stage = self._judge(task), on_stage or (lambda _: None)
        on_stage("building")
        rival = options.get("rival") if judge.prepared and judge.prepared.has_room_for_a_rival else None
        build = partial(self._build, judge, stock=options.get("stock", False))
        builds, *rivals = side_by_side(build, [source, rival.source] if rival else [source])
        quick, every_size = options.get("quick", False), options.get("every_size", False)
        order = Judge(seed=seed, quick=quick, every_size=every_size, rival=rival.verdict if rival else None)
        ruling = self._rule(judge, [builds, *rivals], order, on_stage)
        retried: set[bool] = set()  # A doubt and a fault of ours each get a second try.
        while (ruling.doubtful or ruling.verdict.status == "harness_error") and ruling.doubtful not in retried:
            retried.add(ruling.doubtful)
            order.seed += not ruling.doubtful  # The draw itself may have taken the judge down.
            if ruling.verdict.status != "rejected":  # The rival may have taken the room.
                order.rival, rivals = None, []
            ruling = self._rule(judge, [builds, *rivals], order, on_stage)
        if self._gpu and sanitizer.is_wanted(ruling.verdict, options.get("sanitize", False)):
            on_stage("sanitizing")
            ruling.verdict = sanitizer.examine(self._tools(judge), self._builder.toolchain.sanitizer, builds, ruling)
        self._warm.require_open()
        notes = ruling.verdict.notes + (judge.prepared.caveats if judge.prepared else [])
        return ruling.verdict.model_copy(update={"seed": order.seed, "build": builds.method, "notes": notes})

    def trace(self, task: Task, source: str | None = None) -> Trace:
        if refusal := (preparation := self.prepare(task)).refusal:
            raise TaskError(refusal)
        judge = self._judge(task)
        slowest = next(iter(preparation.slowest_first), None)
        size, tools = slowest.size if slowest else {}, self._tools(judge)
        if source is not None:
            return self._tracer.of_candidate(tools, judge.job, self._build(judge, source, stock=False), size)
        best = (slowest or preparation).best_baseline or "eager"
        if not (self._gpu and BASELINES[best].method.backend):  # A CPU's profiler sees compiled code as one call.
            return trace_eager(tools, judge.job, size)
        with judge.in_use, self._lease():
            return judge.trace(best, size)

    def release(self, task: Task) -> None:
        with self._lock:
            judge = self._judges.pop(task.digest, None)
        if judge:
            judge.release()

    def close(self) -> None:
        self._closed.set()
        self._warm.close()

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._builder.toolchain.ncu)

    def _build(self, judge: JudgeHandle, source: str, *, stock: bool) -> CandidateBuilds:
        builds = CandidateBuilds(self._builder, judge.job, source.encode(errors="replace").decode(), stock=stock)
        builds.probe(self._warm, self._policy(judge, gpu=False))
        return builds

    def _rule(self, judge: JudgeHandle, builds: list[CandidateBuilds], order: Judge, on_stage: OnStage) -> Ruling:
        """Holds a trial; and another after each build that the candidate asks for, and each experiment that ends it."""
        while True:
            outcome = self._trial(judge, builds, order, on_stage)
            if isinstance(outcome, NeedsBuild):
                on_stage("building")
                if not builds[0].add(outcome.requests):
                    message = f"It asks for more than {MAX_BUILDS} builds, or for a different one on each start."
                    return Ruling(verdict=Verdict(status="rejected", message=message))
            elif outcome.fatal and outcome.fatal not in order.lacks:
                order.lacks[outcome.fatal] = outcome.verdict.message.rpartition("\n")[2][-300:].rstrip(".")
            else:
                return outcome

    def _trial(
        self, judge: JudgeHandle, builds: list[CandidateBuilds], order: Judge, on_stage: OnStage
    ) -> Ruling | NeedsBuild:
        """`builds` are the candidate's, and then any rival's."""
        on_stage("queued")
        with ExitStack() as stack:
            # They confine themselves while they wait, and leave the device alone until they have their assignments.
            entry, policy = "kernelagent.sandbox.worker.serve:serve", self._policy(judge)
            workers = [stack.enter_context(closing(self._warm.spawn(entry, policy))) for _ in builds]
            stack.enter_context(judge.in_use)
            stack.enter_context(self._lease())
            for worker in workers:
                stack.enter_context(worker)  # It ends before the lease does.
            for worker in workers:
                stack.callback(worker.kill)  # So that they end side by side.
            on_stage("checking")
            busy = gpus.busy_notes(self._gpu)
            for worker, its_builds in zip(workers, builds, strict=True):
                with suppress(ChannelClosed):  # The judge will find it dead.
                    worker.channel.send(its_builds.assignment(worker.scratch))
            outcome = judge.rule(workers, order.model_copy(update={"shared_device": bool(busy)}), on_stage)
            if isinstance(outcome, Ruling) and outcome.worker_lost:
                outcome.verdict.message += f"The candidate's process {workers[0].ending()}"
        if isinstance(outcome, Ruling):
            outcome.verdict.notes += busy
        return outcome

    def _judge(self, task: Task) -> JudgeHandle:
        with self._lock:
            if not self._judges:
                self._builder.require_tools()
                _in_background(self._builder.warm_up)
            if task.digest not in self._judges:
                self._warm.expect(task)
                settings, data = self._settings, self._data
                if known_good.is_its_task(task):
                    settings, data = known_good.SETTINGS, UserData()
                job = Job(task=task, settings=settings, kind=self._kind)
                self._judges[task.digest] = JudgeHandle(self._warm, job, self._toolkit, data)
            return self._judges[task.digest]

    def _tools(self, judge: JudgeHandle) -> Tools:
        return Tools(self._warm, self._policy(judge), self._lease)

    def _policy(self, judge: JudgeHandle, *, gpu: bool = True) -> Policy:
        task_bytes = judge.prepared.task_bytes if judge.prepared else 0
        memory = min(max(8 * GIB, 16 * task_bytes), host_memory() // 2)
        limits = Limits(memory_bytes=memory, file_bytes=GIB // 4, scratch_bytes=GIB)
        return Policy(gpu=gpu and self._kind == "cuda", read=self._toolkit, limits=limits)

    @property
    def _toolkit(self) -> list[Path]:
        return self._builder.toolchain.readable

    def _lease(self) -> AbstractContextManager[None]:
        return lease(self._gpu.uuid if self._gpu else "cpu", self._closed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _in_background(work: Callable[[], None]) -> None:
    """The next call that needs the work waits for it, and meets any failure again."""

    def quietly() -> None:
        with suppress(MachineError):
            work()

    threading.Thread(target=quietly, daemon=True).start()
