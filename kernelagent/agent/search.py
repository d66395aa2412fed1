"""The search: ask, judge, and ask again in the light of the verdicts."""

import time

from kernelagent.agent.asking import ask
from kernelagent.agent.judging import judge_waiting, recheck_winner
from kernelagent.agent.llm import LLM, OutOfMoney, OutOfReplies, OutOfTime
from kernelagent.agent.observer import Observer
from kernelagent.agent.strategy import next_round, spent_budget
from kernelagent.runs.record import Stop
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator


def search(store: Store, llm: LLM, evaluator: Evaluator, observer: Observer) -> None:
    """Goes on from wherever the record stands, so a new run and a resumed one are the same to it."""
    stop = _play_rounds(store, llm, evaluator, observer)
    recheck_winner(store, evaluator, observer)
    store.save_best()
    store.save_header(stop=stop)


def _play_rounds(store: Store, llm: LLM, evaluator: Evaluator, observer: Observer) -> Stop:
    run, budget = store.run, store.run.header.budget
    began = time.monotonic() - run.header.seconds
    while True:
        judge_waiting(store, evaluator, observer)
        store.save_header(seconds=time.monotonic() - began)
        if stop := spent_budget(run, budget):
            return stop
        seconds_left = 60 * budget.max_minutes - run.header.seconds if budget.max_minutes else None
        try:
            for plan in next_round(run):
                ask(store, plan, llm, seconds_left, observer)
        except OutOfReplies:
            return "replies"
        except OutOfMoney:
            return "cost"
        except OutOfTime:
            return "minutes"
        finally:
            store.save_header(seconds=time.monotonic() - began)
