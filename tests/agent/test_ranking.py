"""The leader is found by the candidates' own times, head to head, and its figure is one that holds twice."""

from pathlib import Path

import pytest
from sample_runs import GOOD, TASK, Watched, add_attempt, bench, candidate, header, verdict

from kernelagent.agent.observer import Observer
from kernelagent.agent.search.confirming import FAR, recheck_winner
from kernelagent.agent.search.judging import hold_matches, judge_waiting
from kernelagent.agent.search.requests import requests_for
from kernelagent.agent.search.strategy import next_round
from kernelagent.runs import ranking
from kernelagent.runs.record import Plan, entries
from kernelagent.runs.store import create_run, read_run
from kernelagent.runs.wording import outcome
from kernelagent.schema.verdict import Match


@pytest.fixture
def store():
    with create_run(Path("run"), header(), TASK, bench()) as store:
        yield store


def timed(store, time_ms, speedup, code=None, **matches):
    attempt = add_attempt(store, speedup, code=code)
    found = [Match(against=id[1:], speedup=gain, low=gain - 0.001, high=gain + 0.001) for id, gain in matches.items()]
    store.save_verdict(attempt, attempt.verdict.model_copy(update={"time_ms": time_ms, "matches": found}))


def test_a_drifting_baseline_has_no_say(store):
    timed(store, 0.152, 0.77 / 0.152)
    timed(store, 0.108, 0.42 / 0.108)
    assert store.run.best.id == "002" and ranking.match_due(entries(store.run.attempts)) == ("002", "001")


def test_a_match_overrules_times_that_were_taken_apart(store):
    timed(store, 1.0, 2.0)
    timed(store, 0.8, 2.5, _001=0.9)
    timed(store, 1.2, 1.7, _001=1.005)
    assert store.run.best.id == "001"
    timed(store, 1.3, 1.5, _001=1.1)
    assert read_run(Path("run")).best.id == "004" and not ranking.match_due(entries(store.run.attempts))


@pytest.mark.parametrize(
    ("gain", "peak", "leader"),
    [(1.0, 90, "002"), (0.995, 90, "002"), (1.0, 97, "001"), (0.97, 10, "001"), (1.03, 200, "002")],
)
def test_memory_decides_between_candidates_of_equal_speed(store, gain, peak, leader):
    timed(store, 1.0, 2.0)
    timed(store, 1.0, 2.0, _001=gain)
    store.run.attempts[0].verdict.peak_bytes, store.run.attempts[1].verdict.peak_bytes = 100, peak
    assert store.run.best.id == leader


def test_only_those_who_could_lead_meet_the_new_leader(store):
    timed(store, 1.0, 2.0)
    timed(store, 0.3, 6.0, _001=3.0)
    timed(store, 0.4, 5.0, _001=0.9)
    timed(store, 0.9, 2.2, _001=1.1)
    assert not ranking.match_due(entries(store.run.attempts))
    timed(store, 0.35, 5.5, _001=2.9)
    assert ranking.match_due(entries(store.run.attempts)) == ("005", "002")


def test_a_leader_from_a_faster_host_is_met_on_this_one(store, evaluator):
    timed(store, 0.01, 200.0, code=candidate(before="time.sleep(0.02)"))
    store.save_candidate(Plan(number=2, round=1, goal="given"), candidate(before="time.sleep(0.002)"))
    judge_waiting(store, evaluator, Observer())
    assert store.run.best.id == "002" and store.run.best.verdict.matches[0].against == "001"


def test_those_judged_side_by_side_meet_afterwards_and_twins_need_not(store, evaluator):
    slow = candidate(before="time.sleep(0.02)")
    timed(store, 1.0, 2.0, code=slow)
    timed(store, 1.0, 2.0, code=f"# A comment.\n{slow}")
    timed(store, 1.5, 1.3, code=GOOD)
    watched = Watched(evaluator)
    hold_matches(store, watched, Observer())
    assert [source for source, *_ in watched.calls] == [GOOD] and store.run.best.id == "003"


@pytest.mark.parametrize(
    ("later", "reported", "is_unsettled"),
    [([1.05], 1.05, False), ([7.03, 7.0], 7.0, False), ([7.03, 1.0], 1.0, False), ([3.0, 7.03], 3.0, True)],
)
def test_a_disagreeing_second_check_is_not_the_last_word(store, evaluator, monkeypatch, later, reported, is_unsettled):
    monkeypatch.setattr("kernelagent.agent.search.confirming.FAR", FAR)
    add_attempt(store, 0.99)
    verdicts = [verdict(speedup) for speedup in later]
    recheck_winner(store, Watched(evaluator, lambda *_: verdicts.pop(0)), Observer())
    result = read_run(Path("run")).best.result
    assert not verdicts and result.timing.speedup == reported
    assert any("unsettled" in note for note in result.notes) == is_unsettled


def no_drop_in(store, speedup, **plan):
    attempt = add_attempt(store, speedup, **plan)
    store.save_verdict(attempt, attempt.verdict.model_copy(update={"drop_in": False, "lacks": ["nan"]}))


def test_a_drop_in_goes_before_a_faster_candidate_and_that_is_repaired(store):
    no_drop_in(store, 4.0)
    assert store.run.best.id == "001" and "No candidate was a drop-in" in " ".join(outcome(store.run))
    repair = next_round(store.run)[0]
    assert (repair.goal, repair.parent) == ("repair", "001")
    assert "no drop-in, and so it cannot win" in requests_for(store.run, repair)[0].messages[-1].content
    add_attempt(store, 2.0, goal="repair", parent="001")
    no_drop_in(store, 8.0, goal="improve", parent="002")
    assert store.run.best.id == "002" and not ranking.match_due(entries(store.run.attempts))
    assert ("repair", "003") in [(plan.goal, plan.parent) for plan in next_round(store.run)]
