"""A batch against a slow endpoint that throws 429s and 500s, and the same batch against one that answers at once.

python benchmarks/batch_waiting.py [--device cpu] [--tasks 20] [--attempts 3] [--seconds 20] [--capacity N]
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from batch_workloads import require_all_ok, tiny_reply, write_replies, write_tiny_tasks
from kernelagent.agent.batch.optimize import optimize_batch

from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author, Options
from kernelagent.runs.batch.record import Limits
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.sandbox.devices.opening import open_evaluator
from kernelagent.schema.settings import JudgeSettings
from kernelagent.tasks.discovery import find_tasks

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from scripted_server import ScriptedServer, error

SETTINGS = JudgeSettings(baseline="eager")


class Clocked:
    """The real evaluator, with a record of when it was at work."""

    def __init__(self, evaluator, capacity):
        self._evaluator, self._spans, self.releases = evaluator, [], 0
        self.capacity = capacity or evaluator.capacity

    def __getattr__(self, name):
        return getattr(self._evaluator, name)

    def prepare(self, task):
        with self._clock():
            return self._evaluator.prepare(task)

    def evaluate(self, *arguments, **options):
        with self._clock():
            return self._evaluator.evaluate(*arguments, **options)

    def trace(self, *arguments):
        with self._clock():
            return self._evaluator.trace(*arguments)

    def release(self, task):
        self.releases += 1
        with self._clock():
            self._evaluator.release(task)

    @contextmanager
    def _clock(self):
        start = time.monotonic()
        yield
        self._spans.append((start, time.monotonic()))

    def busy_seconds(self):
        total = reached = 0
        for start, end in sorted(self._spans):
            total, reached = total + max(0, end - max(start, reached)), max(end, reached)
        return total


def endpoint(kind: str, seconds: float, refused: float, answers: Counter) -> ScriptedServer:
    luck, numbers = random.Random(0), itertools.count()

    def answer(request):
        status = luck.choices([200, 429, 500], [1 - refused, refused * 2 / 3, refused / 3])[0]
        answers[status] += 1
        if status != 200:
            return error(status, "not now")
        time.sleep(seconds)
        return tiny_reply(kind, next(numbers))

    return ScriptedServer(answer)


def timed(label: str, tasks: Path, author: Author, evaluator: Clocked, attempts: int) -> float:
    found, limits, start = find_tasks([tasks]), Limits(attempts=attempts), time.monotonic()
    with patch("kernelagent.sandbox.devices.opening.open_evaluator", lambda *_, **__: nullcontext(evaluator)):
        options = Options(settings=SETTINGS, author=author, limits=limits, run_dir=tasks.with_name(label))
        result = batch_result(optimize_batch(found, options, Observer()))
    seconds = time.monotonic() - start
    require_all_ok(result.model_dump(), attempts)
    print(
        f"{label}: {len(found) * attempts} replies judged in {seconds:.0f} s; "
        f"the evaluator was at work for {evaluator.busy_seconds() / seconds:.0%} of it; "
        f"tasks were prepared {evaluator.releases} times, with room for {evaluator.capacity}",
        flush=True,
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--attempts", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--capacity", type=int, help="Hold fewer tasks than the machine has room for.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, open_evaluator(options.device, SETTINGS) as evaluator:
        folder, kind, answers = Path(name), evaluator.machine.kind, Counter()
        replies = write_replies(folder / "replies", [tiny_reply(kind)])
        timed("warm-up", write_tiny_tasks(folder / "one", 1), Author(replies=replies), Clocked(evaluator, None), 1)
        tasks = write_tiny_tasks(folder / "tasks", options.tasks)
        with endpoint(kind, options.seconds, 0.3, answers) as server:
            author = Author(endpoint=EndpointSettings(model="scripted", base_url=server.url))
            slow = timed("slow", tasks, author, Clocked(evaluator, options.capacity), options.attempts)
        print(f"the endpoint's answers, by status: {dict(sorted(answers.items()))}", flush=True)
        assert answers[200] == options.tasks * options.attempts, "a reply was paid for and lost"
        with endpoint(kind, 0, 0, Counter()) as server:
            author = Author(endpoint=EndpointSettings(model="scripted", base_url=server.url))
            quick = timed("instant", tasks, author, Clocked(evaluator, options.capacity), options.attempts)
    print(f"slow against instant: {slow / quick:.2f}x")
    print(f"slow against the replies one after another: {slow / (answers[200] * options.seconds):.2f}x")


if __name__ == "__main__":
    main()
