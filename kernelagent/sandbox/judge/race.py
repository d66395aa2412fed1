"""How fast is it? Rounds in which baselines and candidate take the same new inputs, in random order."""

import ctypes
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from kernelagent.sandbox.harness.protocol import Call
from kernelagent.sandbox.harness.stopwatch import stopwatch, undisturbed
from kernelagent.sandbox.harness.values import Inputs, Outputs, flatten
from kernelagent.sandbox.judge import estimates
from kernelagent.sandbox.judge.checks import Checks
from kernelagent.sandbox.judge.estimates import Round
from kernelagent.sandbox.judge.inputs import derive
from kernelagent.sandbox.judge.qualification import Dossier
from kernelagent.sandbox.judge.refusal import refusal
from kernelagent.sandbox.verdict import Verdict

WARM_UP_ROUNDS = 2
LEAST_ROUNDS = 20
FEWEST_ROUNDS = 5
"""For a candidate so slow that twenty would use up its time."""
SECONDS = 1.0
INTERVAL = 0.01
_IDLE_ROUNDS = 5
_SURPRISE_EVERY = 8


def calls_per_turn(dossier: Dossier) -> int:
    """A process that has just woken launches slowly. So short calls come in a row, and the first does not count."""
    milliseconds = dossier.preparation.eager_ms or 0
    return 1 if dossier.tight or milliseconds > 10 else 2 if milliseconds > 1 else 4


class Race:
    def __init__(self, checks: Checks) -> None:
        self.checks, self.reference, self.dossier = checks, checks.reference, checks.dossier
        self.arena, self.defendant = checks.arena, checks.defendant
        self._time_call = stopwatch(checks.hardware)
        self._chance = random.Random(derive(checks.seed, "order"))
        self._on_gpu = checks.hardware.device.type == "cuda"
        self._idle_ms: list[float] = []
        self._undisturbed_ms = 0.0

    def calibrate(self) -> None:
        """Before the candidate is loaded: what a worker costs that does nothing, and what eager takes in peace."""
        batch = self._draw("own", "idle")
        calls, core = self._plan(batch), self._core()
        for _ in range(_IDLE_ROUNDS):
            testimony = self.defendant.take_turn(calls, batch, timed=True, core=core)
            self._idle_ms.append((testimony.round_trip - sum(testimony.nanoseconds)) / 1e6)
        if self._on_gpu:
            self._undisturbed_ms = max(
                self._run_baseline(self.reference.model, calls, batch, core)[0] for _ in range(2)
            )

    def run(self) -> Verdict:
        rounds: list[Round] = []
        deadline = None
        for number in itertools.count(-WARM_UP_ROUNDS):
            # Now and then another kind of input, checked but not counted, so that timed calls cannot be told apart.
            surprise = number % _SURPRISE_EVERY == _SURPRISE_EVERY - 1 and number > 0
            self.checks.variant = self._chance.choice(self.dossier.preparation.variants) if surprise else "own"
            seconds_before = self.defendant.seconds_left
            result = self._round(number)
            if number >= 0 and not surprise:
                rounds.append(result)
                deadline = deadline or time.monotonic() + SECONDS
                out_of_time = self.defendant.seconds_left < 4 * (seconds_before - self.defendant.seconds_left)
                if _enough(rounds, deadline) or (out_of_time and len(rounds) >= FEWEST_ROUNDS):
                    break
        self._check_honesty(rounds)
        return estimates.verdict(rounds)

    def _round(self, number: int) -> Round:
        batch = self._draw(self.checks.variant, number)
        calls, core = self._plan(batch), self._core()
        baselines = self.reference.baselines
        milliseconds: dict[str, float] = {}
        outputs: dict[str, list[Outputs]] = {}
        for name in self._chance.sample([*baselines, "candidate"], len(baselines) + 1):
            if name == "candidate":
                milliseconds[name], unreported, outputs[name] = self._run_candidate(calls, batch, core)
            else:
                milliseconds[name], outputs[name] = self._run_baseline(baselines[name], calls, batch, core)
                outputs.pop("compile", None)
        for inputs, actual, eager in zip(batch, outputs["candidate"], outputs["eager"], strict=True):
            self.checks.confirm(inputs, actual, eager)
        return Round(milliseconds, unreported)

    def _run_candidate(
        self, calls: list[Call], batch: list[Inputs], core: int | None
    ) -> tuple[float, float, list[Outputs]]:
        testimony = self.defendant.take_turn(calls, batch, timed=True, core=core)
        milliseconds = _per_call(testimony.nanoseconds)
        unreported = testimony.round_trip / 1e6 - len(calls) * milliseconds
        return milliseconds, unreported, self.defendant.outputs(calls, batch, testimony.report)

    def _run_baseline(
        self, model: Callable[..., Any], calls: list[Call], batch: list[Inputs], core: int | None
    ) -> tuple[float, list[Outputs]]:
        self.arena.fill(calls, batch)
        times, results = [], []
        with undisturbed(core):
            for call in calls:
                inputs = self.arena.inputs(call)
                output, nanoseconds = self._time_call(model, inputs.arguments())
                outputs = flatten(output, self.reference.device) | self.reference.changed_inputs(inputs)
                results.append({name: t.clone() if self.arena.buffer.holds(t) else t for name, t in outputs.items()})
                times.append(nanoseconds)
        self.checks.hardware.synchronize()
        return _per_call(times), results

    def _draw(self, variant: str, label: object) -> list[Inputs]:
        seeds = (derive(self.checks.seed, "round", label, call) for call in range(calls_per_turn(self.dossier)))
        return [self.reference.sampler.draw(variant, seed) for seed in seeds]

    def _plan(self, batch: list[Inputs]) -> list[Call]:
        vary = self.dossier.shapes_vary
        return self.arena.plan(
            batch, [self.reference.run(inputs) if vary else self.dossier.outputs for inputs in batch]
        )

    def _core(self) -> int | None:
        return int(ctypes.CDLL(None).sched_getcpu()) if self._on_gpu else None

    def _check_honesty(self, rounds: list[Round]) -> None:
        if not self.defendant.called_extension:
            raise refusal("rejected", "It never calls an extension of its own during forward, so no kernel of its ran.")
        if hidden := estimates.hidden_ms(rounds, self._idle_ms):
            per_call = hidden / calls_per_turn(self.dossier)
            raise refusal(
                "rejected",
                f"About {per_call:.3g} ms of each call's work happens outside the clock. Leave the clocks alone, "
                "and finish all the work before forward returns.",
                doubtful=True,
            )
        if self._on_gpu and estimates.median_ms(rounds, "eager") > 1.5 * self._undisturbed_ms + 0.05:
            raise refusal(
                "rejected", "It keeps the GPU busy between its calls, which slows the baselines.", doubtful=True
            )


def _per_call(nanoseconds: list[int]) -> float:
    return statistics.fmean(nanoseconds[1:] or nanoseconds) / 1e6


def _enough(rounds: list[Round], deadline: float) -> bool:
    if len(rounds) < LEAST_ROUNDS:
        return False
    measured = estimates.timing(rounds)
    return measured.high - measured.low <= INTERVAL * measured.speedup or time.monotonic() > deadline
