"""The evaluator for one device of this machine."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from kernelagent.errors import MachineError, TaskError
from kernelagent.sandbox import devices, sanitizer, user_paths
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.candidate_builds import MAX_BUILDS, CandidateBuilds
from kernelagent.sandbox.confinement import layers
from kernelagent.sandbox.confinement.cgroups import host_cores
from kernelagent.sandbox.confinement.policy import GIB, Limits, Policy, host_memory
from kernelagent.sandbox.evaluator import Machine, Preparation, Stage
from kernelagent.sandbox.harness.protocol import Failed, Job, Judge, Kind, NeedsBuild, Ruling
from kernelagent.sandbox.judge_handle import JudgeHandle
from kernelagent.sandbox.lease import lease
from kernelagent.sandbox.processes.channel import ChannelClosed
from kernelagent.sandbox.processes.warm import Warm
from kernelagent.sandbox.profiling.figures import Rates, Trace
from kernelagent.sandbox.profiling.tracer import Tracer
from kernelagent.sandbox.settings import JudgeSettings, UserData, cache_folder
from kernelagent.sandbox.tools import Tools
from kernelagent.sandbox.verdict import Verdict
from kernelagent.tasks.files import MAX_SOURCE_BYTES
from kernelagent.tasks.task import Task

OnStage = Callable[[Stage], None]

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
        self._settings, self._gpu = settings, devices.choose(device)
        self._kind: Kind = "cuda" if self._gpu else "cpu"
        self._warm = Warm(self._gpu.uuid if self._gpu else None, confined=confined)
        self._builder = Builder(self._warm, self._gpu.capability if self._gpu else None, cache_folder())
        self._judges: dict[str, JudgeHandle] = {}
        self._rates: Rates | None = None
        """Measured by the first judge that had the device to itself."""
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
        with judge.starting:
            if judge.prepared is None:
                _ = self.machine
                # The import takes seconds, for which a GPU need not wait. On a CPU it would disturb another's clock.
                judge.launch(import_compiler=bool(self._gpu) and self._settings.baseline == "both")
                with self._lease():
                    busy = self._busy_notes()
                    judge.prepared = judge.start(self._rates)
                if (profile := judge.prepared.preparation.profile) and not busy:
                    self._rates = profile.rates
                judge.prepared.preparation.notes += busy
        return judge.prepared.preparation

    def _warm_up(self) -> None:
        """Starts on the precompiled headers, if they are missing. A build waits for them, and meets any failure."""

        def work() -> None:
            with suppress(MachineError):
                self._builder.warm_up()

        self._builder.toolchain.require(cuda=self._kind == "cuda")
        threading.Thread(target=work, daemon=True).start()

    def evaluate(
        self,
        task: Task,
        source: str,
        seed: int,
        *,
        sanitize: bool = False,
        stock: bool = False,
        quick: bool = False,
        on_stage: OnStage | None = None,
    ) -> Verdict:
        if len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
            return Verdict(status="rejected", message=f"The file is larger than {MAX_SOURCE_BYTES >> 20} MiB.")
        if refusal := self.prepare(task).refusal:
            raise TaskError(refusal)
        judge, on_stage = self._judge(task), on_stage or (lambda _: None)
        on_stage("building")
        builds = self._build(judge, source, stock=stock)
        ruling = self._rule(judge, builds, Judge(seed=seed, quick=quick), on_stage)
        if ruling.doubtful or ruling.verdict.status == "harness_error":
            # The draw itself may have taken the judge down.
            seed += not ruling.doubtful
            ruling = self._rule(judge, builds, Judge(seed=seed, quick=quick), on_stage)
        if self._gpu and sanitizer.is_wanted(ruling.verdict, sanitize):
            on_stage("sanitizing")
            ruling.verdict = sanitizer.examine(self._tools(judge), self._builder.toolchain.sanitizer, builds, ruling)
        self._warm.require_open()
        notes = ruling.verdict.notes + (judge.prepared.caveats if judge.prepared else [])
        return ruling.verdict.model_copy(update={"seed": seed, "build": builds.method, "notes": notes})

    def trace(self, task: Task, source: str | None = None) -> Trace:
        if refusal := (preparation := self.prepare(task)).refusal:
            raise TaskError(refusal)
        judge = self._judge(task)
        builds = None if source is None else self._build(judge, source, stock=False)
        size = max(preparation.sizes, key=lambda listed: listed.eager_ms).size if preparation.sizes else {}
        return self._tracer.run(self._tools(judge), judge.job, builds, size)

    def release(self, task: Task) -> None:
        with self._lock:
            judge = self._judges.pop(task.digest, None)
        if judge:
            judge.close()

    def close(self) -> None:
        self._closed.set()
        self._warm.close()

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._builder.toolchain.ncu)

    def _build(self, judge: JudgeHandle, source: str, *, stock: bool) -> CandidateBuilds:
        builds = CandidateBuilds(self._builder, judge.job, source.encode(errors="replace").decode(), stock=stock)
        builds.scout(self._warm, self._policy(judge, gpu=False))
        return builds

    def _rule(self, judge: JudgeHandle, builds: CandidateBuilds, order: Judge, on_stage: OnStage) -> Ruling:
        """Starts a worker, and another after each build that one asks for."""
        while isinstance(outcome := self._trial(judge, builds, order, on_stage), NeedsBuild):
            on_stage("building")
            if not builds.add(outcome.requests):
                message = f"It asks for more than {MAX_BUILDS} builds, or for a different one on each start."
                return Ruling(verdict=Verdict(status="rejected", message=message))
        return outcome

    def _trial(
        self, judge: JudgeHandle, builds: CandidateBuilds, order: Judge, on_stage: OnStage
    ) -> Ruling | NeedsBuild:
        on_stage("queued")
        # It confines itself while it waits. It leaves the device alone until it has its assignment.
        worker = self._warm.spawn("kernelagent.sandbox.worker.serve:serve", self._policy(judge))
        with closing(worker), self._lease(), worker:  # It ends before the lease does.
            on_stage("checking")
            busy = self._busy_notes()
            with suppress(ChannelClosed):  # The judge will find it dead.
                worker.channel.send(builds.assignment(worker.scratch))
            outcome = judge.rule(worker, order.model_copy(update={"shared_device": bool(busy)}), on_stage)
            if isinstance(outcome, Ruling) and outcome.worker_lost:
                outcome.verdict.message += f"The candidate's process {worker.ending()}"
        if isinstance(outcome, Ruling):
            outcome.verdict.notes += busy
        return outcome

    def _judge(self, task: Task) -> JudgeHandle:
        with self._lock:
            if not self._judges:
                self._warm_up()
            if task.digest not in self._judges:
                self._warm.expect(task)
                job = Job(task=task, settings=self._settings, kind=self._kind)
                self._judges[task.digest] = JudgeHandle(self._warm, job, self._toolkit, self._data)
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

    def _busy_notes(self) -> list[str]:
        return [note] if self._gpu and (note := devices.busy_note(self._gpu)) else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
