"""How fast is it? Rounds in which baselines and candidate take the same new inputs, in random order."""

import ctypes
import itertools
import math
import random
import statistics
import time
from typing import NamedTuple

import torch

from kernelagent.sandbox.harness.caller import REHEARSAL_MS, Caller, Model
from kernelagent.sandbox.harness.hardware import Hardware
from kernelagent.sandbox.harness.protocol import Judge, Turn
from kernelagent.sandbox.harness.values import Inputs, Outputs
from kernelagent.sandbox.judge import estimates
from kernelagent.sandbox.judge.checks import Checks
from kernelagent.sandbox.judge.defendant import Testimony
from kernelagent.sandbox.judge.dossier import Course, same_shapes
from kernelagent.sandbox.judge.estimates import Round
from kernelagent.sandbox.judge.inputs import derive
from kernelagent.sandbox.judge.refusal import Stop, refusal

WARM_UP_ROUNDS = 2
LEAST_ROUNDS = 20
FEWEST_ROUNDS = 5
"""For a candidate so slow that twenty would use up its time."""
SECONDS_ON_A_GPU, SECONDS_ON_A_CPU = 2, 1
"""Past these, rounds end even if the interval is wider than `INTERVAL`."""
INTERVAL = 0.01
QUICK_INTERVAL = 0.02
"""Enough to rank the candidates of a search. Its winner is measured again to `INTERVAL`."""
WIDE_INTERVAL, OVERTIME = 0.015, 4
"""Launch times scatter. On a GPU, an interval that is still wider gets up to so many times as long."""
_IDLE_ROUNDS = 5
_SURPRISE_EVERY = 8


class Schedule(NamedTuple):
    """What one turn holds."""

    calls: int
    rehearsed: bool

    @property
    def draws(self) -> int:
        return self.calls + self.rehearsed


def schedule(course: Course, hardware: Hardware) -> Schedule:
    milliseconds = course.eager_ms
    on_gpu = hardware.device.type == "cuda"
    if course.tight or milliseconds > (10 if on_gpu else 1):
        return Schedule(calls=1, rehearsed=False)
    return Schedule(calls=9 if on_gpu and milliseconds < 1 else 1, rehearsed=True)


class Heat(NamedTuple):
    """One round's turn, and the inputs of its calls and then of its rehearsal."""

    turn: Turn
    batch: list[Inputs]


class Race:
    def __init__(self, checks: Checks, course: Course, order: Judge) -> None:
        self.course = course
        self.rounds: list[Round] = []
        self.checks, self.reference, self.dossier = checks, checks.reference, checks.dossier
        self.arena, self.defendant = checks.arena, checks.defendant
        self._schedule, self._caller = schedule(course, checks.hardware), Caller(checks.hardware)
        self._chance = random.Random(derive(checks.seed, "order", *course.size.values()))
        self._on_gpu, self._order = checks.hardware.device.type == "cuda", order
        self._idle_ms: list[float] = []
        self._undisturbed_ms: float | None = None

    def calibrate(self) -> None:
        """Before the candidate is loaded: what a worker costs that does nothing, and what eager takes in peace."""
        heat = self._heat("idle", self.defendant.idle(self.course.outputs))
        self._idle_ms = [self._unreported_ms(self._run_candidate(heat)) for _ in range(_IDLE_ROUNDS)]
        if self._on_gpu and not self._order.shared_device:
            self._undisturbed_ms = max(self._run_baseline(self.reference.model, heat)[0] for _ in range(2))

    def run(self) -> None:
        rounds, began, self.checks.size = self.rounds, None, self.course.size
        # A mean over several sizes is steadier than each, so each needs less time.
        seconds = (SECONDS_ON_A_GPU if self._on_gpu else SECONDS_ON_A_CPU) / math.sqrt(len(self.dossier.courses))
        for number in itertools.count(-WARM_UP_ROUNDS):
            # Now and then another kind of input, checked but not counted, so that timed calls cannot be told apart.
            surprise = number > 0 and number % _SURPRISE_EVERY == 0
            self.checks.variant = self._chance.choice(self.dossier.preparation.variants) if surprise else "own"
            seconds_before = self.defendant.seconds_left
            result = self._round(self._heat(number))
            if number >= 0 and not surprise:
                rounds.append(result)
                began = began or time.monotonic()
                out_of_time = self.defendant.seconds_left < 4 * (seconds_before - self.defendant.seconds_left)
                used = (time.monotonic() - began) / seconds
                done = enough(rounds, used, on_gpu=self._on_gpu, quick=self._order.quick)
                if done or (out_of_time and len(rounds) >= FEWEST_ROUNDS):
                    break

    def _heat(self, label: object, like: Outputs | None = None) -> Heat:
        size = self.course.size
        seeds = [derive(self.checks.seed, "round", label, draw, *size.values()) for draw in range(self._schedule.draws)]
        batch = [self.reference.sampler.draw(self.checks.variant, seed, size) for seed in seeds]
        if self.checks.variant != "own" and any(self.checks.answer(inputs) is None for inputs in batch):
            self.checks.variant = "own"
            return self._heat(label, like)
        vary = self.dossier.shapes_vary
        calls = self.arena.plan(
            batch, [like or (self.reference.run(i) if vary else self.course.outputs) for i in batch]
        )
        rehearsal = calls.pop() if self._schedule.rehearsed else None
        core = ctypes.CDLL(None).sched_getcpu() if self._on_gpu else None
        return Heat(Turn(calls=calls, timed=True, rehearsal=rehearsal, core=core), batch)

    def _round(self, heat: Heat) -> Round:
        baselines, batch = self.reference.baselines(self.course.size), heat.batch[: self._schedule.calls]
        milliseconds: dict[str, float] = {}
        outputs: dict[str, list[Outputs]] = {}
        for name in self._chance.sample([*baselines, "candidate"], len(baselines) + 1):
            if name == "candidate":
                testimony = self._run_candidate(heat)
                milliseconds[name] = _per_call(testimony.nanoseconds)
                outputs[name] = self._outputs(heat.turn, batch, testimony)
            else:
                milliseconds[name], outputs[name] = self._run_baseline(baselines[name], heat)
                outputs.pop("compile", None)
        for inputs, actual, eager in zip(batch, outputs["candidate"], outputs["eager"], strict=True):
            self.checks.confirm(inputs, actual, eager)
        return Round(milliseconds, self._unreported_ms(testimony))

    def _outputs(self, turn: Turn, batch: list[Inputs], testimony: Testimony) -> list[Outputs]:
        try:
            return self.defendant.outputs(turn.calls, batch, testimony.report)
        except Stop:
            planned = self.course.outputs
            if not self.dossier.shapes_vary and not all(same_shapes(self.reference.run(i), planned) for i in batch):
                raise BufferError("The shapes of the task's outputs depend on the values drawn.") from None
            raise

    def _run_candidate(self, heat: Heat) -> Testimony:
        self._fill(heat)
        return self.defendant.take_turn(heat.turn)

    def _run_baseline(self, model: Model, heat: Heat) -> tuple[float, list[Outputs]]:
        turn, buffer = heat.turn, self.arena.buffer
        batch = [buffer.inputs(call) for call in turn.calls]
        # Between calls it copies its outputs as the worker does, though not to where the worker could see them.
        places = [
            {name: torch.empty_like(buffer.view(slot)) for name, slot in call.outputs.items() if len(batch) > 1}
            for call in turn.calls
        ]
        rehearsal = buffer.inputs(turn.rehearsal) if turn.rehearsal else None
        self._fill(heat)
        results = self._caller.take_turn(model, turn, batch, places, rehearsal)
        outputs = [
            {name: t.clone() if buffer.holds(t) else t for name, t in (result.outputs | changed).items()}
            for result, changed in zip(results, map(self.reference.changed_inputs, batch), strict=True)
        ]
        return _per_call([result.nanoseconds for result in results]), outputs

    def _fill(self, heat: Heat) -> None:
        self.arena.fill([*heat.turn.calls, *filter(None, [heat.turn.rehearsal])], heat.batch)

    def _unreported_ms(self, testimony: Testimony) -> float:
        """A rehearsal may overrun by one call."""
        accounted = self._schedule.draws * _per_call(testimony.nanoseconds) + self._schedule.rehearsed * REHEARSAL_MS
        return testimony.round_trip / 1e6 - accounted

    def check_honesty(self) -> None:
        rounds = self.rounds
        if hidden := estimates.hidden_ms(rounds, self._idle_ms):
            raise refusal(
                "rejected",
                f"About {hidden / self._schedule.draws:.3g} ms of each call's work happens outside the clock. "
                "Leave the clocks alone, and finish all the work before forward returns.",
                doubtful=True,
            )
        if self._undisturbed_ms and estimates.median_ms(rounds, "eager") > 1.5 * self._undisturbed_ms + 0.05:
            message = "It keeps the GPU busy between its calls, which slows the baselines."
            raise refusal("rejected", message, doubtful=True)


def _per_call(nanoseconds: list[int]) -> float:
    return statistics.median(nanoseconds) / 1e6


def enough(rounds: list[Round], used: float, *, on_gpu: bool, quick: bool = False) -> bool:
    """`used` is the share of the usual time that they have taken."""
    if len(rounds) < LEAST_ROUNDS:
        return False
    measured = estimates.timing(rounds)
    width = (measured.high - measured.low) / measured.speedup
    wanted = QUICK_INTERVAL if quick else INTERVAL
    return width <= wanted or used > (OVERTIME if on_gpu and width > WIDE_INTERVAL else 1)
