"""What resuming does to one run, whether it stands alone or in a batch."""

from kernelagent.agent.observer import Observer
from kernelagent.agent.search.strategy import is_out_of_replies, is_out_of_time, spent_budget
from kernelagent.runs.record import FORMAT, Bench, Budget, Run, Steering
from kernelagent.runs.store import Store


def has_work(
    run: Run, budget: Budget, steering: Steering, model: str | None, *, offline: bool, files: int | None = None
) -> bool:
    """Whether the search could get any further on these terms. If not, no device need be touched."""
    header = run.header
    if not header.stop or steering.start_from != header.steering.start_from:
        return True
    if any(not attempt.judged for attempt in run.arrived):
        return True
    if header.stop == "minutes":  # It may have been in a sweep, which needs no reply.
        return not is_out_of_time(run, budget)
    is_spent = bool(spent_budget(run, budget) or is_out_of_replies(run, files))
    if header.stop == "waiting":
        return is_spent or not offline
    is_another_model = model not in (None, header.endpoint and header.endpoint.model)
    is_renewed = budget.exceeds(header.budget) or steering != header.steering or is_another_model
    gave_up = header.stop in ("floor", "stalled") and not is_renewed
    return budget.variants > header.budget.variants or not (is_spent or gave_up)


def awaits_a_verdict(run: Run) -> bool:
    """What is owed even when the budget is spent: a verdict for each candidate, and the winner's second."""
    return any(not attempt.judged for attempt in run.arrived) or bool(run.best and not run.best.recheck)


def adopt_bench(store: Store, bench: Bench, observer: Observer) -> None:
    """Verdicts count together only if one machine gave them, on the same checks."""
    then, now = store.run.preparation, bench.preparation
    if not bench.machine.is_like(store.run.machine):
        observer.note("The device or its software differs from the run's, so its candidates are measured again.")
    elif store.run.header.format < FORMAT:
        observer.note("An earlier version judged the run's candidates, on fewer checks, so they are judged again.")
    elif then.user_digest != now.user_digest:
        observer.note("The run's candidates were not checked on these tensors, so they are judged again.")
    elif then.disturbed and not now.disturbed:
        observer.note("Another program used the device when the run's baselines were timed, so all is measured again.")
    else:
        return
    store.change_bench(bench)
