"""The search: ask, judge, tune, and ask again in the light of the verdicts."""

from kernelagent.agent.llm.interface import LLM
from kernelagent.agent.observer import Observer
from kernelagent.agent.search.asking import ask_pending, drop_unfinished_round
from kernelagent.agent.search.baselines import autotune_meanwhile
from kernelagent.agent.search.clock import Clock
from kernelagent.agent.search.confirming import recheck_winner
from kernelagent.agent.search.judging import judge_waiting, take_given
from kernelagent.agent.search.requests import store_round, store_traces
from kernelagent.agent.search.stopping import reason_to_stop
from kernelagent.agent.search.strategy import next_round
from kernelagent.agent.search.tuning import tune
from kernelagent.runs.record import Stop
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator


def search(store: Store, llm: LLM, evaluator: Evaluator, observer: Observer, deadline: float | None = None) -> None:
    """Goes on from wherever the record stands, so a new run and a resumed one are the same to it."""
    with Clock(store, deadline) as clock:
        drop_unfinished_round(store)
        take_given(store)
        stop = _run_rounds(store, llm, evaluator, clock, observer)
    if stop != "waiting":
        recheck_winner(store, evaluator, observer)
    store.save_best()
    store.save_header(stop=stop)


def _run_rounds(store: Store, llm: LLM, evaluator: Evaluator, clock: Clock, observer: Observer) -> Stop:
    run, files = store.run, llm.limit
    stop: Stop | None = None
    while True:
        judge_waiting(store, evaluator, observer)
        if not run.pending and stop != "minutes":
            # At the floor a sweep can gain little, and the second check may yet let the search go on.
            last = (stop or reason_to_stop(run, files)) not in (None, "floor")
            stop = tune(store, evaluator, clock, observer, last=last) or stop
        if reason_to_stop(run, files) == "floor":
            recheck_winner(store, evaluator, observer)  # One lucky measurement must not end the search.
        clock.save()
        if stop := stop or reason_to_stop(run, files):
            return stop
        if clock.is_up:
            return "minutes"
        plans = [] if run.pending else next_round(run, files)
        if plans and files is None:  # A trace takes seconds, and no file's reply depends on it.
            store_traces(store, plans, evaluator, observer)
            autotune_meanwhile(store, evaluator)
        stop = ask_pending(store, llm, clock, observer, store_round(store, plans, observer))
