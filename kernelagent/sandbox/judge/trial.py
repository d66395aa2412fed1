"""One candidate's trial, from its first call to its verdict."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from kernelagent.sandbox.harness.memory import weight_bytes
from kernelagent.sandbox.harness.protocol import Judge, NeedsBuild, Ruling
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.checks import private, training, unlisted_sizes
from kernelagent.sandbox.judge.checks.checks import Checks
from kernelagent.sandbox.judge.checks.drop_in import DropIn
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.checks.worker_client import WorkerClient
from kernelagent.sandbox.judge.inputs.sizes import named
from kernelagent.sandbox.judge.qualify.user_data import UserTensors
from kernelagent.sandbox.judge.refusal import Stop, refusal
from kernelagent.sandbox.judge.timing import estimates
from kernelagent.sandbox.judge.timing.baselines import Baselines
from kernelagent.sandbox.judge.timing.summary import summary
from kernelagent.sandbox.judge.timing.timer import Timer
from kernelagent.schema.profile import Size
from kernelagent.schema.verdict import Property, Verdict

_MIB = 1 << 20
_NO_ROOM = Verdict(status="runtime_error", message="it runs out of memory")


class Trial:
    def __init__(
        self, examiner: Examiner, baselines: Baselines, order: Judge, data: UserTensors, rival: WorkerClient | None
    ) -> None:
        self._examiner, self._order, self._data, self._rival = examiner, order, data, rival
        self._reference, self._qualified, self._worker = examiner.reference, examiner.qualified, examiner.worker
        self._checks = Checks(examiner)
        self._notes: list[str] = []
        self._timers = [Timer(examiner, baselines, task_size, order) for task_size in self._qualified.task_sizes]

    def run(self, on_timing: Callable[[], None]) -> Ruling | NeedsBuild:
        try:
            unlisted = self._check()
            on_timing()
            verdict = self._time()
            self._try_as_a_drop_in(verdict)
            private.check(self._checks, self._data)
        except Stop as stop:
            return self._placed(stop.outcome) if isinstance(stop.outcome, Ruling) else stop.outcome
        verdict.notes += self._notes
        if self._data.description:
            verdict.message += f" It is also right {self._data.description}."
        if (truth := self._reference.truth_name) != "float64":
            other = "the reference itself" if truth == "reference" else "the reference in float32"
            verdict.notes.append(f"Compared with {other}, since float64 does not run or does not fit.")
        return Ruling(verdict=verdict, size=max(unlisted, key=_odd_values, default=None))

    def _check(self) -> list[Size]:
        self._worker.attach(tight=self._qualified.tight)
        self._with_the_rival(lambda rival: rival.attach(tight=self._qualified.tight))
        for timer in self._timers:
            timer.rounds.calibrate(shared_device=self._order.shared_device)
        self._checks.run()
        training.check(self._examiner)
        unlisted = unlisted_sizes.check(self._checks)
        self._notes += unlisted_sizes.check_densely(self._checks) if self._order.every_size else []
        self._reference.forget_float64()
        if self._qualified.tight:
            self._examiner.hardware.release()
        return unlisted

    def _time(self) -> Verdict:
        self._with_the_rival(lambda rival: rival.load(gather(self._reference.model)))
        for timer in self._timers:
            if len(self._timers) > 1:
                self._worker.renew()
            timer.time_calls(self._rival)
        self._examiner.size = None
        if not self._worker.called_extension:
            raise refusal("rejected", "It never calls an extension of its own during forward, so no kernel of its ran.")
        has_peak = self._reference.terms.backward and self._reference.device.type == "cuda"
        # Before the weighing, which frees cuBLAS's workspaces.
        peak_bytes = training.peak_bytes(self._examiner) if has_peak else None
        extra_bytes = max(0, self._worker.held_bytes() - weight_bytes(self._reference.model))
        self._time_replays()
        verdict = estimates.verdict([timer.measured for timer in self._timers])
        verdict.accuracy, verdict.extra_bytes = self._examiner.accuracy, extra_bytes
        verdict.peak_bytes = None if peak_bytes is None else peak_bytes + extra_bytes
        verdict.baselines_peak_bytes = self._qualified.preparation.baselines_peak_bytes
        return verdict

    def _time_replays(self) -> None:
        with _survivable(lambda: "capture" if any(timer.is_captured for timer in self._timers) else None):
            for timer in self._timers:
                self._worker.renew()
                timer.time_replays(self._rival)

    def _try_as_a_drop_in(self, verdict: Verdict) -> None:
        drop_in = DropIn(self._examiner, self._order.lacks)
        if any(timer.is_captured and not timer.is_replayed for timer in self._timers):
            self._worker.load(gather(self._reference.model))  # A wrong replay may have left this one in any state.
        with _survivable(lambda: drop_in.under_test):
            drop_in.run(was_replayed=all(timer.is_replayed for timer in self._timers))
        self._examiner.size = None
        allowed = {"weights"} if self._reference.settings.frozen_weights else set()
        verdict.lacks = sorted(drop_in.lacks)
        verdict.lacks += ["capture"] if any(timer.lacks_capture for timer in self._timers) else []
        verdict.drop_in = set(verdict.lacks) <= allowed
        obstacle = next((timer.obstacle for timer in self._timers if timer.obstacle), "")
        verdict.message = summary(
            verdict, obstacle, [why for name, why in drop_in.lacks.items() if name not in allowed]
        )
        if (held := verdict.extra_bytes or 0) >= max(_MIB, weight_bytes(self._reference.model) / 10):
            verdict.message += f" Between calls it holds {held / _MIB:,.1f} MiB beyond the weights."
        if self._data.description:
            drop_in.start_afresh()

    def _with_the_rival(self, step: Callable[[WorkerClient], object]) -> None:
        """Its failure is not the candidate's."""
        try:
            if self._rival:
                step(self._rival)
        except Stop:
            self._rival = None

    def _placed(self, ruling: Ruling) -> Ruling:
        ruling.variant, ruling.size = self._examiner.variant, self._examiner.size or None
        if ruling.size:
            unlisted = "" if ruling.size in self._reference.sizes else " (not listed, but within the range of SIZES)"
            ruling.verdict.message = f"At {named(ruling.size)}{unlisted}: {ruling.verdict.message}"
        return ruling


@contextmanager
def _survivable(under_test: Callable[[], Property | None]) -> Iterator[None]:
    """A failure inside is a property that the candidate lacks, if one is under test, and no refusal."""
    try:
        yield
    except (Stop, torch.OutOfMemoryError) as error:
        outcome = error.outcome if isinstance(error, Stop) else Ruling(verdict=_NO_ROOM.model_copy())
        if isinstance(outcome, NeedsBuild) or not under_test():
            raise
        outcome.fatal = under_test()
        raise Stop(outcome) from None


def _odd_values(size: Size) -> int:
    return sum(value % 2 for value in size.values() if value > 1)
