"""What is asked next and when the search stops, on records that are made without judging anything."""

import collections
import random
from pathlib import Path

import pytest
from sample_runs import TASK, bench, header, stored_run, verdict, with_floor

from kernelagent.agent.options import read_options
from kernelagent.agent.search.requests import requests_for
from kernelagent.agent.search.stopping import reason_to_stop
from kernelagent.agent.search.strategy import next_round
from kernelagent.errors import UsageError
from kernelagent.runs.exchange import Reply, Usage
from kernelagent.runs.record import Attempt, Budget, Run, Steering
from kernelagent.runs.store import open_run, read_run


def new_run(attempts, on=None, **limits):
    return Run(folder=Path(), header=header(budget=Budget(attempts=attempts, **limits)), task=TASK, bench=on or bench())


def answer(run, plan, outcome):
    reply = Reply(text="", usage=Usage(cost_usd=1))
    code = None if outcome == "no_code" else f"number = {plan.number}"
    run.attempts.append(Attempt(**dict(plan), reply=reply, code=code, verdict=verdict(outcome)))


def played(run, *rounds):
    for outcomes in rounds:
        for plan, outcome in zip(next_round(run), outcomes, strict=True):
            answer(run, plan, outcome)
    return run


def asked(run):
    return ", ".join(f"{plan.goal} {int(plan.parent or 0)}/{plan.direction}" for plan in next_round(run))


SLIP = "build_error"


@pytest.mark.parametrize(
    ("attempts", "rounds", "expected"),
    [
        (3, [], "first 0/0"),
        (3, [["no_code"]], "first 0/0"),
        (3, [["wrong"]], "repair 1/0"),
        (3, [["wrong"], ["no_code"]], "repair 1/0"),
        (3, [["wrong"], [0.5]], "improve 2/0"),
        (3, [[2.0], [1.0]], "improve 1/1"),
        (3, [[2.0], ["wrong"]], "repair 2/0"),
        (8, [], "first 0/0, first 0/1, first 0/2"),
        # A runner-up is refined only while it is competitive.
        (8, [[2.0, 1.8, 1.0]], "improve 1/0, improve 2/0"),
        (8, [[2.0, 1.2, 1.0]], "improve 1/0, improve 1/1"),
        # An idea that has never run goes before a runner-up, and with a compile error even before the leader.
        (8, [[2.0, 1.8, "wrong"]], "improve 1/0, repair 3/0"),
        (8, [[2.0, "wrong", SLIP]], "repair 3/0, improve 1/0"),
        (8, [[1.0, "wrong", "timeout"]], "repair 2/0, repair 3/0"),
        # Beside a correct idea, a wrong result gets one repair and a compile error two.
        (8, [[2.0, 1.0, "wrong"], [3.0, "wrong"]], "improve 4/0, improve 4/1"),
        (8, [[2.0, 1.0, SLIP], [SLIP, 3.0]], "improve 5/0, repair 4/0"),
        # A failed refinement is repaired, unless another has overtaken it.
        (8, [[2.0, 1.0, 1.0], [SLIP, 1.9]], "repair 4/0, improve 1/2"),
        (8, [[2.0, 1.0, 1.0], [SLIP, 3.0]], "improve 5/0, improve 5/1"),
        (8, [[2.0, "no_code", 1.0]], "improve 1/0, first 0/1"),
        (8, [["wrong", SLIP, "wrong"], ["wrong", "wrong"]], "repair 3/0, repair 5/0"),
        # The last reply goes to the leader.
        (4, [[2.0, SLIP], [SLIP]], "improve 1/0"),
        # In a rut: a new idea, and a runner-up that had been left behind.
        (50, [[2.0, 1.2, 0.5], [1.9, 1.9, 1.9]], "improve 1/3, first 0/3, improve 2/0"),
    ],
)
def test_what_is_asked_next(attempts, rounds, expected):
    assert asked(played(new_run(attempts), *rounds)) == expected


def test_with_nothing_correct_an_idea_is_given_up_after_three_repairs():
    run = played(new_run(30), *[["wrong"] * 3] * 3)
    assert asked(run) == "repair 7/1, repair 8/1, repair 9/1"
    assert asked(played(run, ["wrong"] * 3)) == "first 0/3, first 0/4, first 0/5"


def test_a_given_candidate_is_built_on_even_if_it_is_slow():
    run = played(new_run(8), [3.0, 1.0, 1.0])
    run.attempts.append(Attempt(number=4, round=1, goal="given", code="mine = 1", verdict=verdict(0.5)))
    assert asked(run) == "improve 4/0, improve 1/0"


def test_the_leader_is_shown_each_rival_design_once():
    run = played(new_run(8, bench("cuda")), [2.0, 1.2, 0.5])
    assert [(plan.parent, plan.partner) for plan in next_round(run)] == [("001", "002"), ("001", None)]
    assert [plan.partner for plan in next_round(played(run, [2.2, 1.9]))] == [None, None]


def test_a_round_is_no_wider_than_the_money_allows():
    assert asked(played(new_run(50, max_cost=3.5), [2.0, 1.9, 1.9])) == "improve 1/0"


WIDTHS = {1: [1], 3: [1, 1, 1], 4: [2, 1, 1], 5: [2, 2, 1], 8: [3, 2, 2, 1], 10: [3, 2, 2, 2, 1]}


@pytest.mark.parametrize("attempts", [*WIDTHS, 23, 50])
def test_whatever_the_verdicts_the_budget_is_kept_and_no_request_is_repeated(attempts):
    for chance in map(random.Random, range(10)):
        run = new_run(attempts)
        while not (stop := reason_to_stop(run)):
            for plan in next_round(run):
                answer(run, plan, chance.choice([SLIP, "wrong", "no_code", *[chance.uniform(0.5, 3)] * 3]))
        moves = [(each.goal, each.parent, each.direction) for each in run.attempts if each.code]
        assert len(set(moves)) == len(moves)
        assert len(run.answered) == attempts if stop == "attempts" else len(run.answered) < attempts
        if attempts in WIDTHS:
            assert list(collections.Counter(each.round for each in run.attempts).values()) == WIDTHS[attempts]


@pytest.mark.parametrize(
    ("kind", "outcomes", "stop"),
    [
        ("cuda", [3.9, 1.0, "wrong"], "floor"),
        ("cuda", [3.0, 1.0, 1.0], None),
        ("cpu", [3.9, 1.0, 1.0], None),
        ("cuda", [3.9, 1.0, SLIP], None),
        ("cuda", [3.9, 1.0, "no_code"], None),
        ("cuda", [9.0, 1.0, 1.0], None),
    ],
    ids=["near", "far", "on a CPU", "an idea is owed a repair", "an idea is missing", "the floor is disproved"],
)
def test_stopping_near_the_floor(kind, outcomes, stop):
    assert reason_to_stop(played(new_run(8, with_floor(kind)), outcomes)) == stop


@pytest.mark.parametrize(
    ("changes", "stop"),
    [
        ({"budget": Budget(attempts=3)}, "floor"),
        ({"budget": Budget(attempts=2)}, "floor"),
        ({"budget": Budget(attempts=4)}, None),
        ({"steering": Steering(hints=["Fold the scale."])}, None),
    ],
)
def test_a_user_who_asks_for_more_gets_it(changes, stop):
    stored_run("run", 3.9, on=with_floor(), budget=Budget(attempts=3))
    with open_run(Path("run")) as store:
        store.save_header(**changes)
    assert reason_to_stop(read_run(Path("run")), files=3) == stop


def prompts(run):
    return [request.messages[-1].content for plan in next_round(run) for request in requests_for(run, plan)]


def test_requests_follow_from_the_record_alone():
    run = stored_run("run", "wrong", 1.5)
    assert prompts(run) == prompts(read_run(run.folder.rename("moved")))


def test_the_language_is_stored_until_another_is_given():
    steering = read_options("best", language="triton").steering.plus(read_options("best").steering)
    run = read_run(stored_run("run", "wrong", on=with_floor(), steering=steering).folder)
    assert "expert in Triton" in requests_for(run, next_round(run)[0])[0].messages[0].content
    assert steering.plus(Steering(language="cuda")).language == "cuda"
    with pytest.raises(UsageError, match="Bad value for --language"):
        read_options("best", language="rust")


def test_our_own_failure_is_never_shown():
    run = stored_run("run", "wrong", 2.0)
    run.attempts[0].verdict = verdict("harness_error", "The judge was lost.")
    assert not any("harness_error" in prompt or "judge was lost" in prompt for prompt in prompts(run))
