"""What must a candidate beat? Each of PyTorch's own ways to run the task, timed at each listed size."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch

from kernelagent.sandbox.harness import graphs
from kernelagent.sandbox.harness.buffer import exact_copy
from kernelagent.sandbox.harness.caller import Caller
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.memory import peak_memory
from kernelagent.sandbox.harness.protocol import GRADIENT
from kernelagent.sandbox.harness.step import Step, Steppable, afresh
from kernelagent.sandbox.harness.tracing import trace
from kernelagent.sandbox.harness.values import Inputs, Outputs, fingerprint
from kernelagent.sandbox.judge.comparison import distance
from kernelagent.sandbox.judge.inputs.sampler import SEED
from kernelagent.sandbox.judge.qualify.qualified import QualifiedTask, TaskSize, same_shapes
from kernelagent.sandbox.judge.qualify.steps import Steps
from kernelagent.sandbox.judge.reference.reference import Reference, tf32
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.sandbox.judge.timing import autotuning
from kernelagent.sandbox.judge.timing.estimates import mean_times
from kernelagent.sandbox.judge.timing.operators import Profiler
from kernelagent.schema.baselines import BASELINES, METHODS, PLAIN, Baseline, Level, up_to
from kernelagent.schema.preparation import ListedSize
from kernelagent.schema.profile import Size, Trace

T = TypeVar("T")

_FEWEST_CALLS = 16
"""That a verdict takes."""
_SECONDS = 0.06
"""For each baseline at each size. It only has to find the best, which every verdict times again."""
_RECOMPILES = 8 * 2 * len(METHODS)
"""For each size. Past its limit, torch.compile would quietly run eager."""


class Baselines:
    def __init__(self, reference: Reference, hardware: Hardware, qualified: QualifiedTask) -> None:
        self._reference, self._hardware, self._qualified = reference, hardware, qualified
        self._on_gpu = hardware.device.type == "cuda"
        self._listed = [
            ListedSize(size=each.size, inputs=each.inputs, outputs=each.returned) for each in qualified.task_sizes
        ]
        self._steps: dict[str, Step] = {"eager": reference.step}
        self._tried: set[Baseline] = set()
        self._working: list[Baseline] = []
        self._tuning_thread: ThreadPoolExecutor | None = None
        """cuDNN keeps its first choice of algorithm for each thread, so it tunes only in one that has made none."""
        self._inputs = reference.sampler.kept
        self._tf32_matters = False
        self.has_tf32 = self._on_gpu and any(
            value.dtype == "float32" for value in [*qualified.task_sizes[0].inputs, *qualified.preparation.weights]
        )

    def measure(self, steps: Steps, profiler: Profiler) -> None:
        """Fills in the qualified with the quick ones, and with eager's profile."""
        for task_size, listed in zip(self._qualified.task_sizes, self._listed, strict=True):
            steps.announce(None)
            task_size.eager_ms = listed.baselines_ms["eager"] = self._milliseconds(BASELINES["eager"], task_size)
            self._require_time_for(task_size)
        self._tried.add(BASELINES["eager"])
        self._tf32_matters = self.has_tf32 and self._tf32_changes_the_output()
        self._add(steps, "eager" if self._reference.settings.baseline == "eager" else "both")
        self._reference.compiled = self._steps["compile"] if BASELINES["compile"] in self._working else None
        steps.optional("profile", "There is no profile", partial(self._profile, profiler))
        self._record()

    def autotune(self, steps: Steps, ask_for_lease: Callable[[bool], None]) -> None:
        """Adds the slow ones. `ask_for_lease` gives the device up, or waits for it."""
        # What a task holds while it compiles must leave room for any other.
        is_small = max(map(self._call_bytes, self._qualified.task_sizes)) < self._hardware.memory_bytes / 16
        lease = autotuning.SharedLease(ask_for_lease if is_small else lambda _: None)
        if self._on_gpu:
            self._tuning_thread = ThreadPoolExecutor(1, initializer=_start_thread)
            self._tried -= {each for each in self._working if each.name not in PLAIN}
        self._add(steps, "best", lease if self._on_gpu else None)
        self._qualified.preparation.autotuned = True
        self._record()

    def times_at(self, task_size: TaskSize) -> dict[str, float]:
        return next(listed.baselines_ms for listed in self._listed if listed.size == task_size.size)

    def allows_graphs(self, task_size: TaskSize) -> bool:
        """A graph holds one set of shapes and plain arguments, and memory for a call of its own."""
        is_static = not (self._qualified.shapes_vary or self._reference.sampler.changing)
        return self._on_gpu and is_static and self._has_room(task_size, 2 * self._call_bytes(task_size))

    def allows_a_rival(self) -> bool:
        """It has weights, perhaps a packed copy, and a call's memory, beside that of any graphs."""
        weights = 2 * self._qualified.weight_bytes
        return all(
            self._has_room(
                task_size, weights + (2.5 if self.allows_graphs(task_size) else 0.5) * self._call_bytes(task_size)
            )
            for task_size in self._qualified.task_sizes
        )

    def step(self, baseline: Baseline) -> Step:
        return self._steps[baseline.method.name]

    def run(self, baseline: Baseline, work: Callable[[], T]) -> T:
        """Does the work with PyTorch's switches as this baseline has them."""
        thread = None if baseline.name in PLAIN else self._tuning_thread

        def switched() -> T:
            with ExitStack() as switches:
                if baseline.tf32:
                    switches.enter_context(tf32(True))
                if thread:
                    switches.enter_context(_cudnn_tuning())
                return work()

        return thread.submit(switched).result() if thread else switched()

    def capture(self, baseline: Baseline, batch: list[Inputs]) -> graphs.Replay:
        return self.run(baseline, lambda: graphs.Replay(self.step(baseline), batch))

    def trace(self, baseline: Baseline, size: Size) -> Trace:
        """A replay runs the same kernels as a call."""
        self._reference.reseed(SEED)  # The last trial may have left the user's own weights.
        inputs = self._inputs(size)
        with afresh(self.step(baseline), inputs) as call:
            self.run(baseline, call)
        with afresh(self.step(baseline), inputs) as call:
            found = trace(partial(self.run, baseline, call), self._hardware, size, None)
        return found.model_copy(update={"baseline": baseline.method.name})

    def _add(self, steps: Steps, level: Level, lease: autotuning.SharedLease | None = None) -> None:
        self._reference.reseed(SEED)  # A frozen baseline keeps these weights, and a trial may have left the user's.
        for baseline in up_to(level, frozen=self._reference.settings.frozen_weights):
            if baseline not in self._tried and self._applies(baseline, steps):
                self._tried.add(baseline)
                consequence = f"{baseline.title} is left out"
                if steps.optional(baseline.name, consequence, partial(self._time, baseline, steps, lease)):
                    self._working.append(baseline)

    def _applies(self, baseline: Baseline, steps: Steps) -> bool:
        """Each builds on a simpler one, and is not tried if that has failed."""
        if baseline.tf32 and not self._tf32_matters:
            return False
        if baseline.graph:
            is_deadly = any(
                BASELINES[step].graph for step in steps.deadly if step in BASELINES and step != baseline.name
            )
            if is_deadly or not any(map(self.allows_graphs, self._qualified.task_sizes)):
                return False
        simpler = {baseline._replace(tf32=False), baseline._replace(graph=False)} - {baseline, BASELINES["eager"]}
        return simpler <= set(self._working)

    def _time(self, baseline: Baseline, steps: Steps, lease: autotuning.SharedLease | None) -> None:
        times = {}
        for number, task_size in enumerate(self._qualified.task_sizes):
            steps.announce(baseline.name)
            if baseline.graph and not self.allows_graphs(task_size):
                continue
            if baseline.method.backend and not baseline.graph:
                with autotuning.compiling(lease) if lease else ExitStack():
                    self.run(baseline, partial(self._compile, baseline, task_size))
                self._require_eagers(
                    self._inputs(task_size.size), self.run(baseline, partial(self._call, baseline, task_size))
                )
            times[number] = self._milliseconds(baseline, task_size)
        for number, milliseconds in times.items():  # Noise only ever adds to a time.
            known = self._listed[number].baselines_ms
            known[baseline.name] = min(milliseconds, known.get(baseline.name, milliseconds))

    def _compile(self, baseline: Baseline, task_size: TaskSize) -> None:
        """With static shapes, so that each listed size gets kernels of its own."""
        import torch._inductor.config

        config, method = torch._dynamo.config, baseline.method
        config.recompile_limit = _RECOMPILES * len(self._listed)
        config.accumulated_recompile_limit = 32 * config.recompile_limit
        if method.backend and method.name not in self._steps:
            dynamic = None if self._qualified.shapes_vary else False
            options = torch._inductor.list_mode_options(method.mode) | {"freezing": method.frozen}
            compiled = torch.compile(
                self._reference.model,
                backend=method.backend,
                dynamic=dynamic,
                options=options if method.backend == "inductor" else None,
            )
            self._steps[method.name] = self._reference.step.through(compiled)
        # Dynamo makes constants of the weights only if freezing is on while it traces.
        with torch._inductor.config.patch(freezing=method.frozen):
            self._call(baseline, task_size)

    def _call(self, baseline: Baseline, task_size: TaskSize) -> Outputs:
        return self._reference.run(self._inputs(task_size.size), self.step(baseline))

    def _require_eagers(self, inputs: Inputs, outputs: Outputs) -> None:
        """A wrong baseline is no mark to beat. And torch.compile's error widens the bounds for candidates."""
        eager, least = self._reference.run(inputs), self._reference.least_scales
        if not same_shapes(outputs, eager) or any(
            # Rounding moves a value across a ReLU's kink, which changes its gradient whole.
            distance(outputs[name], tensor, ordinary=least.get(name, 0)).l2
            > (0.25 if name.startswith(GRADIENT) else 0.05)
            for name, tensor in eager.items()
        ):
            raise Unfit("its output differs from eager's")

    def _replay(self, baseline: Baseline, task_size: TaskSize) -> Steppable:
        """Captured on one draw, and seen to be right on another."""
        inputs = self._inputs(task_size.size)
        static = self._reference.sampler.draw("own", SEED + 1, task_size.size).map(lambda _, tensor: exact_copy(tensor))
        try:
            replay = self.capture(baseline, [static])
        except graphs.NotCapturable as error:
            raise Unfit(str(error)) from None
        except graphs.CaptureFailed:
            os._exit(1)  # The next judge leaves this step out.
        self._require_eagers(inputs, self._reference.run(inputs, replay))
        return replay

    def _milliseconds(self, baseline: Baseline, task_size: TaskSize) -> float:
        inputs = self._inputs(task_size.size)
        step = self._replay(baseline, task_size) if baseline.graph else self.step(baseline)

        def median() -> float:
            """Of the later half, since a device that has been idle takes some milliseconds to reach its clocks."""
            time_call, deadline = Caller(self._hardware).time_again, time.monotonic() + _SECONDS
            times: list[int] = []
            while len(times) < 3 or time.monotonic() < deadline:
                times.append(time_call(step, inputs))
            return statistics.median(times[len(times) // 2 :]) / 1e6

        milliseconds = self.run(baseline, median)
        if self._on_gpu and step.terms.backward and not baseline.graph:
            with afresh(step, inputs) as call, peak_memory(self._hardware.device) as peak:
                self.run(baseline, call)
            peaks = self._qualified.preparation.baselines_peak_bytes
            peaks[baseline.name] = max(peak[0], peaks.get(baseline.name, 0))
        return milliseconds

    def _require_time_for(self, task_size: TaskSize) -> None:
        if (needed := _FEWEST_CALLS * task_size.eager_ms / 1000) > self._reference.settings.timeout:
            raise Unfit(
                f"The reference takes {task_size.eager_ms / 1000:.2g} s a call, so a candidate as fast would run out "
                f"of time. Pass --timeout {2 * needed:.0f} or more, or make the task smaller."
            )

    def _tf32_changes_the_output(self) -> bool:
        """If not, the task has no float32 matmul, or uses TF32 already."""

        def bits(task_size: TaskSize) -> list[list[int]]:
            return [fingerprint(tensor) for tensor in self._reference.run(self._inputs(task_size.size)).values()]

        for task_size in reversed(self._qualified.task_sizes):
            with tf32(True):
                allowed = bits(task_size)
            if allowed != bits(task_size):
                return True
        return False

    def _profile(self, profiler: Profiler) -> None:
        reference = self._reference
        for task_size, listed in zip(self._qualified.task_sizes, self._listed, strict=True):
            has_tf32 = reference.uses_tf32 or reference.truth_name != "float64"
            listed.profile = profiler.run(reference.step, self._inputs(task_size.size), tf32=has_tf32)

    def _record(self) -> None:
        facts, slowest = self._qualified.preparation, max(self._listed, key=lambda each: each.eager_ms or 0)
        facts.inputs, facts.outputs, facts.profile = slowest.inputs, slowest.outputs, slowest.profile
        facts.baselines_ms = mean_times([each.baselines_ms for each in self._listed])
        facts.sizes = self._listed if self._reference.sizes else []

    def _call_bytes(self, task_size: TaskSize) -> int:
        """What judging takes beyond the weights. One call takes under half of it."""
        return task_size.needed_bytes - 3 * self._qualified.weight_bytes

    def _has_room(self, task_size: TaskSize, more_bytes: float) -> bool:
        return task_size.needed_bytes + more_bytes < 0.8 * self._hardware.memory_bytes


def _start_thread() -> None:
    torch.set_grad_enabled(False)
    torch.cuda.synchronize()  # Makes the device's context current here.


@contextmanager
def _cudnn_tuning() -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
