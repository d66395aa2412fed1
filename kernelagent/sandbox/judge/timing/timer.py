"""How fast is a correct candidate at one size? As a plain call, and then as a replayed CUDA graph.

The plain calls come first and are checked in full. So nothing that a capture does to the candidate can be held against
it, and whatever goes wrong after one only costs it its `graph_ms`.
"""

import math
from contextlib import suppress
from itertools import chain

from kernelagent.sandbox.harness.protocol import Judge, Ruling
from kernelagent.sandbox.judge.checks.examiner import Examiner
from kernelagent.sandbox.judge.checks.worker_client import WorkerClient
from kernelagent.sandbox.judge.qualify.qualified import TaskSize
from kernelagent.sandbox.judge.refusal import Stop
from kernelagent.sandbox.judge.timing import estimates
from kernelagent.sandbox.judge.timing.baselines import Baselines
from kernelagent.sandbox.judge.timing.estimates import CANDIDATE, Measured, Round
from kernelagent.sandbox.judge.timing.rounds import Contender, Goal, Lineup, Rounds
from kernelagent.schema.baselines import BASELINES, PLAIN, fastest

_FULL = Goal(rounds=20, interval=0.01)
_QUICK = Goal(rounds=20, interval=0.02)
"""Enough to rank the candidates of a search. Its winner is measured again in full."""
_QUICK_CALLS, _QUICK_REPLAYS = Goal(rounds=8, interval=math.inf, checked=20), Goal(rounds=8, interval=0.02)
"""Where replays follow the calls, it is those that rank, and they scatter far less."""
_CLEARLY_SLOWER = 1.1
_SIGNED_PROBES = 3


class Timer:
    def __init__(self, examiner: Examiner, baselines: Baselines, task_size: TaskSize, order: Judge) -> None:
        self.rounds = Rounds(examiner, baselines, task_size)
        self.obstacle = order.lacks.get("capture", "")
        """Why the candidate is not timed as a replay."""
        self.is_captured = False
        self._examiner, self._task_size, self._order = examiner, task_size, order
        self._candidate = Contender(examiner.worker)
        times = baselines.times_at(task_size)
        self._has_tf32, self._has_graphs = baselines.has_tf32, baselines.allows_graphs(task_size)
        self._reference_replays = any(BASELINES[name].graph for name in times)
        self._plain = [name for name in PLAIN if name in times]
        self._best = list(dict.fromkeys(filter(None, [fastest(times), fastest(times, tf32=True)])))
        self._calls: list[Round] = []
        self._later: list[Round] = []

    def time_calls(self, rival: WorkerClient | None) -> None:
        if self._has_graphs:
            goal, lineup = _QUICK_CALLS, Lineup(self._candidate, self._plain)
        else:
            baselines = list(dict.fromkeys(self._plain + self._best))
            goal, lineup = _QUICK, Lineup(self._candidate, baselines, self._seated(rival))
        self._calls = self._measure(lineup, goal)

    def time_replays(self, rival: WorkerClient | None) -> None:
        """Against the best baselines and the rival. A candidate that cannot be replayed meets them with plain calls."""
        if not self._has_graphs:
            return
        with self.rounds.with_graphs():
            if not self.obstacle:
                self.is_captured = True  # It may not survive the attempt.
                self.obstacle = self.rounds.capture(self._candidate)
                self.is_captured = not self.obstacle
            lineup = Lineup(self._candidate, self._best, self._seated(rival))
            try:
                self._later = self._measure(lineup, _QUICK_REPLAYS)
            except Stop as stop:
                is_wrong = isinstance(stop.outcome, Ruling) and stop.outcome.verdict.status == "wrong"
                if not (is_wrong and self.is_captured):
                    raise
                self._candidate.replay = False
                self.rounds.repeat(self._candidate)  # The graph is to blame only if a plain call gets them right.
                self.obstacle = "a replay gives wrong results, as when a kernel is not launched on the current stream"
                self._later = self._measure(lineup, _QUICK_REPLAYS)

    @property
    def is_replayed(self) -> bool:
        return self._candidate.replay

    @property
    def lacks_capture(self) -> bool:
        """Only where the reference has it."""
        return bool(self.obstacle) and self._reference_replays

    @property
    def measured(self) -> Measured:
        candidate = self._candidate
        found = estimates.measured(
            self._task_size.size, self._calls, self._later, replayed=candidate.replay, has_tf32=self._has_tf32
        )
        found.timing.timing.signed, found.timing.timing.restrided = candidate.variant != "own", candidate.restride
        return found

    def _seated(self, rival: WorkerClient | None) -> Contender | None:
        """It is timed in the way that its own verdict ranks it. None if it fails."""
        sizes = self._order.rival.by_size if self._order.rival else []
        known = next((each for each in sizes if each.size == self._task_size.size), None)
        if rival and known:
            contender = Contender(rival, "signed" if known.timing.signed else "own", restride=known.timing.restrided)
            rival.renew()
            with suppress(Stop):
                if self._has_graphs and known.fastest_ms == known.graph_ms:
                    self.rounds.capture(contender)
                return contender
        return None

    def _measure(self, lineup: Lineup, quick: Goal) -> list[Round]:
        """On the task's own inputs, unless it is clearly slower on signed ones."""
        candidate, goal = lineup.candidate, quick if self._order.quick else _FULL
        may_differ = candidate.variant == "own" and "signed" in self._examiner.qualified.preparation.variants
        self.rounds.one(lineup)
        probe = self.rounds.one(lineup, "signed" if may_differ else None)  # These two are the warm-up.
        rounds = self.rounds.measure(lineup, goal)
        self.rounds.check_honesty(rounds)
        _, usual, high = estimates.own_interval(rounds)
        probes = (self.rounds.one(Lineup(candidate), "signed") for _ in range(_SIGNED_PROBES))
        if may_differ and all(
            each.milliseconds[CANDIDATE] > _CLEARLY_SLOWER * usual for each in chain([probe], probes)
        ):
            candidate.variant = "signed"
            candidate.worker.renew()
            signed = self.rounds.measure(lineup, goal)
            low, time_ms, _ = estimates.own_interval(signed)
            if low > high and time_ms > _CLEARLY_SLOWER * usual:
                self.rounds.check_honesty(signed)
                return signed
            candidate.variant = "own"
        return rounds
