"""Judges candidates that were written elsewhere."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelagent.agent.evaluators import open_evaluator, prepare
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Target
from kernelagent.agent.search.baselines import autotune
from kernelagent.sandbox.evaluator import new_seed
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.verdict import Verdict
from kernelagent.tasks.files import read_source, read_task


def check(
    path: Path,
    candidates: Sequence[Path],
    settings: JudgeSettings,
    target: Target,
    observer: Observer,
    on_verdict: Callable[[Verdict], None] = lambda verdict: None,
) -> list[Verdict]:
    """Several are under way at once; `on_verdict` gets their verdicts in the order given."""
    task = read_task(path)
    sources = [read_source(candidate) for candidate in candidates]
    verdicts = []
    with open_evaluator(target, settings, observer) as evaluator:
        prepare(evaluator, task, observer)
        autotune(evaluator, task, settings, observer)

        def judge(candidate: Path, source: str) -> Verdict:
            verdict = evaluator.evaluate(
                task, source, new_seed(), on_stage=lambda stage: observer.stage(f"{candidate}: {stage}")
            )
            return verdict.model_copy(update={"candidate": name_of(candidate)})

        pool = ThreadPoolExecutor(evaluator.slots)
        try:
            for verdict in pool.map(judge, candidates, sources):
                verdicts.append(verdict)
                on_verdict(verdict)
        finally:
            # Not waited for: after Ctrl-C, it is closing the evaluator that ends the calls under way.
            pool.shutdown(wait=False, cancel_futures=True)
    return verdicts


def name_of(path: Path) -> str:
    """A file name may hold bytes that JSON can't."""
    return str(path).encode(errors="replace").decode()
