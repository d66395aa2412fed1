"""One candidate's trial, from its first call to its verdict."""

from collections.abc import Callable

from kernelagent.sandbox.harness.protocol import Judge, NeedsBuild, Ruling
from kernelagent.sandbox.judge import estimates, private, tour
from kernelagent.sandbox.judge.checks import Checks
from kernelagent.sandbox.judge.race import Race
from kernelagent.sandbox.judge.refusal import Stop, refusal
from kernelagent.sandbox.judge.sizes import named
from kernelagent.sandbox.judge.user_data import UserTensors
from kernelagent.sandbox.profiling.figures import Size
from kernelagent.sandbox.verdict import Verdict
from kernelagent.sandbox.worker.memory import weight_bytes

_MIB = 1 << 20


class Trial:
    def __init__(self, checks: Checks, order: Judge, data: UserTensors, on_timing: Callable[[], None]) -> None:
        self._checks, self._data, self._on_timing = checks, data, on_timing
        self._reference, self._dossier, self._defendant = checks.reference, checks.dossier, checks.defendant
        self._races = [Race(checks, course, order) for course in self._dossier.courses]

    def run(self) -> Ruling | NeedsBuild:
        try:
            unlisted = self._check()
            verdict = self._time()
            self._weigh(verdict)
            private.check(self._checks, self._data)
        except Stop as stop:
            return self._placed(stop.outcome) if isinstance(stop.outcome, Ruling) else stop.outcome
        if self._data.description:
            verdict.message += f" It is also right {self._data.description}."
        if not self._reference.has_float64:
            verdict.notes.append("Compared with the reference itself, since float64 does not run or does not fit.")
        return Ruling(verdict=verdict, size=max(unlisted, key=_odd_values, default=None))

    def _check(self) -> list[Size]:
        self._defendant.attach(tight=self._dossier.tight)
        for race in self._races:
            race.calibrate()
        self._checks.run()
        unlisted = tour.check(self._checks)
        self._reference.forget_float64()
        if self._dossier.tight:
            self._checks.hardware.release()
        return unlisted

    def _time(self) -> Verdict:
        self._on_timing()
        for race in self._races:
            if len(self._races) > 1:
                self._defendant.renew()
            race.run()
        self._checks.size = None
        if not self._defendant.called_extension:
            raise refusal("rejected", "It never calls an extension of its own during forward, so no kernel of its ran.")
        for race in self._races:
            race.check_honesty()
        if self._reference.sizes:
            verdict = estimates.verdict_over_sizes([(race.course.size, race.rounds) for race in self._races])
        else:
            verdict = estimates.verdict(self._races[0].rounds)
        verdict.accuracy = self._checks.accuracy
        return verdict

    def _weigh(self, verdict: Verdict) -> None:
        weights = weight_bytes(self._reference.model)
        verdict.extra_bytes = max(0, self._defendant.held_bytes() - weights)
        if verdict.extra_bytes >= max(_MIB, weights / 10):
            verdict.message += f" Between calls it holds {verdict.extra_bytes / _MIB:,.1f} MiB beyond the weights."

    def _placed(self, ruling: Ruling) -> Ruling:
        ruling.variant, ruling.size = self._checks.variant, self._checks.size or None
        if ruling.size:
            unlisted = "" if ruling.size in self._reference.sizes else " (not listed, but within the range of SIZES)"
            ruling.verdict.message = f"At {named(ruling.size)}{unlisted}: {ruling.verdict.message}"
        return ruling


def _odd_values(size: Size) -> int:
    return sum(value % 2 for value in size.values() if value > 1)
