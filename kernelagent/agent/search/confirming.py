"""The best of many measurements is partly luck, so the winner is measured again, and that is what is reported."""

from kernelagent.agent.observer import Observer
from kernelagent.agent.search.baselines import autotune_run
from kernelagent.agent.search.fingerprint import fingerprint
from kernelagent.agent.search.judging import hold_matches, judge_again
from kernelagent.runs import ranking, wording
from kernelagent.runs.record import Attempt, Run
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.verdict import Verdict

FAR = 1.25
"""Two measurements disagree if their intervals lie this far apart."""


def recheck_winner(store: Store, evaluator: Evaluator, observer: Observer) -> None:
    """A winner that fails gives way to the next."""
    run = store.run
    while (best := run.best) and best.code and not best.recheck:
        autotune_run(store, evaluator, observer)
        twins = [each for each in run.attempts if each.code and fingerprint(each.code) == fingerprint(best.code)]
        verdict = next((twin.recheck for twin in twins if twin.recheck), None)
        verdict = verdict or _settled(run, best, evaluator, observer)
        for twin in twins:
            store.save_recheck(twin, verdict)
        observer.judged(best)
        hold_matches(store, evaluator, observer)


def _settled(run: Run, best: Attempt, evaluator: Evaluator, observer: Observer) -> Verdict:
    """The second verdict. If that disagrees with the first, a third decides."""
    first, code = best.verdict, best.code or ""
    second = judge_again(run, f"Attempt {best.id}, second check", code, evaluator, observer, sanitize=True)
    if not first or second.status != "ok" or agree(first, second):
        return second
    third = judge_again(run, f"Attempt {best.id}, third check", code, evaluator, observer)
    if third.status != "ok" or agree(first, third) or agree(second, third):
        return third
    figures = "; ".join(map(wording.gist, (first, second, third)))
    note = (
        f"Its speed is unsettled: three measurements disagree ({figures}). The lower speed-up of the last two is "
        "reported. Measure it again on a quiet machine, with `kernelagent replay`."
    )
    lower = min(second, third, key=lambda verdict: verdict.timing.speedup if verdict.timing else 0)
    return lower.model_copy(update={"notes": [*lower.notes, note]})


def agree(one: Verdict, other: Verdict) -> bool:
    """On the candidate's own time; and on the speed-up, unless more baselines had come in between."""
    assert one.timing and other.timing
    own = ranking.estimate(one, other)
    if own.low > FAR or own.high < 1 / FAR:
        return False
    is_apart = one.timing.low > FAR * other.timing.high or other.timing.low > FAR * one.timing.high
    return not (is_apart and one.timing.baselines_ms.keys() == other.timing.baselines_ms.keys())
