"""One measurement: rounds in which each contender takes the same new inputs, in random order."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kernelagent.sandbox.harness.caller import REHEARSAL_MS, Caller
from kernelagent.sandbox.harness.graphs import Replay, copy_inputs
from kernelagent.sandbox.harness.protocol import Report, Turn
from kernelagent.sandbox.harness.step import Steppable, written_outputs
from kernelagent.sandbox.harness.values import Outputs
from kernelagent.sandbox.judge.checks.aliases import Aliases
from kernelagent.sandbox.judge.checks.causes import Causes
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.checks.worker_client import TurnResult, WorkerClient
from kernelagent.sandbox.judge.inputs.sampler import derive
from kernelagent.sandbox.judge.qualify.qualified import TaskSize, on_meta, same_shapes
from kernelagent.sandbox.judge.refusal import Stop, refusal
from kernelagent.sandbox.judge.timing import estimates
from kernelagent.sandbox.judge.timing.baselines import Baselines
from kernelagent.sandbox.judge.timing.draws import Draw, Draws
from kernelagent.sandbox.judge.timing.estimates import CANDIDATE, RIVAL, Round
from kernelagent.schema.baselines import BASELINES

FEWEST_ROUNDS = 5
"""For a candidate so slow that more would use up its time."""
SECONDS_ON_A_GPU, SECONDS_ON_A_CPU = 2, 1
"""Past these, rounds end even if the interval is wider than was asked."""
WIDE_INTERVAL, OVERTIME = 0.015, 4
"""Launch times scatter. On a GPU, an interval that is still wider gets up to so many times as long."""
_IDLE_ROUNDS = 5
_SURPRISE_EVERY = 8


class Goal(NamedTuple):
    """When a measurement has had enough rounds."""

    rounds: int
    interval: float
    """The width of the speed-up's 95% interval, relative to the speed-up."""
    checked: int = 0
    """Rounds of the candidate alone, which only check it, make up this number."""


@dataclass
class Contender:
    """A candidate's worker, and how it is timed."""

    worker: WorkerClient
    variant: str = "own"
    replay: bool = False
    restride: bool = False

    def turn(self, turn: Turn) -> Turn:
        return turn.model_copy(update={"replay": self.replay, "restride": self.restride})


@dataclass
class Lineup:
    candidate: Contender
    baselines: list[str] = field(default_factory=list)
    rival: Contender | None = None
    """Its outputs are not delivered, or the candidate could copy them. It is dropped if it fails."""


class Rounds:
    """At one size."""

    def __init__(self, examiner: Examiner, baselines: Baselines, task_size: TaskSize) -> None:
        self._examiner, self._baselines, self._task_size = examiner, baselines, task_size
        self._reference, self._qualified = examiner.reference, examiner.qualified
        self._draws, self._aliases = Draws(examiner, task_size), Aliases(examiner.reference)
        self._schedule, self._caller = self._draws.schedule, Caller(examiner.hardware)
        self._chance = random.Random(derive(examiner.seed, "order", *task_size.size.values()))
        self._on_gpu = examiner.hardware.device.type == "cuda"
        self._idle_ms: list[float] = []
        self._copying_ms = 0.0
        self._latest: Draw | None = None
        self._undisturbed_ms: float | None = None
        self._replays: dict[str, Replay] = {}

    def calibrate(self, *, shared_device: bool) -> None:
        """Before the candidate is loaded: what a worker costs that does nothing, and what eager takes in peace."""
        idle = Contender(self._examiner.worker)
        draw = self._draws.own(idle.worker.idle(self._task_size.outputs))
        self._idle_ms = [self._unreported_ms(self._run_worker(idle, draw)) for _ in range(_IDLE_ROUNDS)]
        if self._on_gpu and not shared_device:
            self._undisturbed_ms = max(self._run_baseline("eager", draw)[0] for _ in range(2))

    @contextmanager
    def with_graphs(self) -> Iterator[None]:
        self._copying_ms = min(self._time_copying() for _ in range(3)) if self._schedule.draws > 1 else 0
        with self._draws.at_fixed_addresses():
            yield
        self._replays, self._latest = {}, None

    def capture(self, contender: Contender) -> str:
        """Has it timed as a replay from now on, or returns the obstacle."""
        draw = self._draws.own()
        self._draws.fill(draw)
        obstacle = contender.worker.capture(contender.turn(draw.turn))
        contender.replay = not obstacle
        return obstacle

    def measure(self, lineup: Lineup, goal: Goal) -> list[Round]:
        """Warm up with `one` first."""
        rounds: list[Round] = []
        worker, began = lineup.candidate.worker, time.monotonic()
        # A mean over several sizes is steadier than each, so each needs less time.
        seconds = (SECONDS_ON_A_GPU if self._on_gpu else SECONDS_ON_A_CPU) / math.sqrt(len(self._qualified.task_sizes))
        is_measured = False
        for number in itertools.count(1):
            seconds_before = worker.seconds_left
            if is_measured:
                self.one(Lineup(lineup.candidate))
            else:
                rounds.append(self.one(lineup))
                is_measured = enough(rounds, goal, (time.monotonic() - began) / seconds, on_gpu=self._on_gpu)
            out_of_time = worker.seconds_left < 4 * (seconds_before - worker.seconds_left)
            if (is_measured and number >= goal.checked) or (out_of_time and number >= FEWEST_ROUNDS):
                break
            if number % _SURPRISE_EVERY == 0:
                # Another kind of input, checked but not counted, so that timed calls cannot be told apart.
                self.one(Lineup(lineup.candidate), self._chance.choice(self._qualified.preparation.variants))
        return rounds

    def one(self, lineup: Lineup, variant: str | None = None) -> Round:
        """A round in which the candidate's outputs are checked."""
        self._examiner.size, self._examiner.variant = self._task_size.size, variant or lineup.candidate.variant
        if (draw := self._draws.of(self._examiner.variant)) is None:
            self._examiner.variant, draw = "own", self._draws.own()
        self._latest = draw if lineup.candidate.replay else None
        return self._round(lineup, draw)

    def repeat(self, candidate: Contender) -> None:
        """Checks it on the inputs of the latest round of replays."""
        assert self._latest
        self._round(Lineup(candidate), self._latest)

    def _round(self, lineup: Lineup, draw: Draw) -> Round:
        candidate, batch, milliseconds = lineup.candidate, draw.counted, {}
        names = [*lineup.baselines, CANDIDATE, *[RIVAL] * bool(lineup.rival)]
        eager: list[Outputs] = []
        for name in self._chance.sample(names, len(names)):
            if name == CANDIDATE:
                result = self._run_worker(candidate, draw)
                milliseconds[name] = _per_call(result.nanoseconds)
                actual = self._outputs(draw, result.report)
            elif name == RIVAL:
                milliseconds |= self._run_rival(lineup, draw)
            elif name == "eager":
                milliseconds[name], eager = self._run_baseline(name, draw)
            else:
                milliseconds[name] = self._run_baseline(name, draw)[0]
        for inputs, outputs, expected in zip(batch, actual, eager or map(self._reference.run, batch), strict=True):
            if failure := self._examiner.failure_beside(inputs, outputs, expected):
                cause = Causes(self._examiner, inputs, on_meta(outputs)).of_a_later_call()
                raise refusal("wrong", f"{cause} {failure.detail}")
        del actual, eager, outputs, expected
        self._aliases.check(result.report.aliases, batch[-1])
        return Round(milliseconds, self._unreported_ms(result) - candidate.replay * self._copying_ms)

    def check_honesty(self, rounds: list[Round]) -> None:
        if hidden := estimates.hidden_ms(rounds, self._idle_ms):
            raise refusal(
                "rejected",
                f"About {hidden / self._schedule.draws:.3g} ms of each call's work happens outside the clock. "
                "Leave the clocks alone, and finish all the work before forward returns.",
                doubtful=True,
            )
        in_peace = self._undisturbed_ms if "eager" in rounds[0].milliseconds else None
        if in_peace and estimates.median_ms(rounds, "eager") > 1.5 * in_peace + 0.05:
            message = "It keeps the GPU busy between its calls, which slows the baselines."
            raise refusal("rejected", message, doubtful=True)

    def _outputs(self, draw: Draw, report: Report) -> list[Outputs]:
        batch = draw.counted
        try:
            return self._examiner.worker.outputs(draw.turn.calls, batch, report)
        except Stop:
            planned = self._task_size.outputs
            if not self._qualified.shapes_vary and not all(same_shapes(self._reference.run(i), planned) for i in batch):
                raise BufferError("The shapes of the task's outputs depend on the values drawn.") from None
            raise

    def _run_worker(self, contender: Contender, draw: Draw) -> TurnResult:
        self._draws.fill(draw)
        result = contender.worker.take_turn(contender.turn(draw.turn))
        contender.restride |= result.report.other_strides
        return result

    def _run_rival(self, lineup: Lineup, draw: Draw) -> dict[str, float]:
        assert lineup.rival
        if lineup.rival.variant not in ("own", self._examiner.variant):
            # In the same places, since the candidate's outputs may lie between them.
            signed = self._draws.batch(lineup.rival.variant)
            draw = draw if self._qualified.shapes_vary else Draw(draw.turn, signed)
        calls = [call.model_copy(update={"outputs": {}}) for call in draw.turn.calls]
        try:
            result = self._run_worker(lineup.rival, Draw(draw.turn.model_copy(update={"calls": calls}), draw.batch))
        except Stop:
            lineup.rival = None
            return {}
        return {RIVAL: _per_call(result.nanoseconds)}

    def _run_baseline(self, name: str, draw: Draw) -> tuple[float, list[Outputs]]:
        baseline, buffer = BASELINES[name], self._examiner.arena.buffer
        turn = draw.turn.model_copy(update={"replay": baseline.graph})
        # Between calls it copies its outputs as the worker does, though not to where the worker could see them.
        places = [
            {output: torch.empty_like(buffer.view(slot)) for output, slot in call.outputs.items() if turn.calls[1:]}
            for call in turn.calls
        ]
        self._draws.fill(draw)
        if baseline.graph and name not in self._replays:
            self._replays[name] = self._baselines.capture(baseline, [buffer.inputs(call) for call in turn.all_calls])
        steps: list[Steppable] = [self._replays.get(name) or self._baselines.step(baseline)] * len(turn.all_calls)
        results = self._baselines.run(baseline, lambda: self._caller.take_turn(steps, turn, buffer, places))
        outputs = [
            {
                output: tensor.clone() if buffer.holds(tensor) or self._reference.step.holds(tensor) else tensor
                for output, tensor in (result.delivered | written_outputs(result.inputs, self._reference.terms)).items()
            }
            for result in (results if name == "eager" else [])
        ]
        return _per_call([result.nanoseconds for result in results]), outputs

    def _time_copying(self) -> float:
        """What a turn of replays spends on moving inputs to its graph's own and back, outside the clock."""
        one, other, *_ = self._draws.batch("own")
        return 2 * self._schedule.draws * self._caller.time(lambda: copy_inputs(one, other))[1] / 1e6

    def _unreported_ms(self, result: TurnResult) -> float:
        """A rehearsal may overrun by one call."""
        accounted = self._schedule.draws * _per_call(result.nanoseconds) + self._schedule.rehearsed * REHEARSAL_MS
        return result.round_trip / 1e6 - accounted


def _per_call(nanoseconds: list[int]) -> float:
    return statistics.median(nanoseconds) / 1e6


def enough(rounds: list[Round], goal: Goal, used: float, *, on_gpu: bool) -> bool:
    """`used` is the share of the usual time that they have taken."""
    if len(rounds) < goal.rounds:
        return False
    width = estimates.width(rounds)
    return width <= goal.interval or used > (OVERTIME if on_gpu and width > WIDE_INTERVAL else 1)
