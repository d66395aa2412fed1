"""How tasks share the evaluator, the endpoint and the budget, with the real evaluator, store and HTTP client."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from in_process import Lent, call
from sample_runs import (
    GOOD,
    NO_CODE,
    QUICK,
    TASK,
    Watched,
    copies_of_the_task,
    fenced,
    verdict,
    write_replies,
    write_task,
)
from scripted_server import ScriptedServer, error, hang, reply

from kernelagent.agent.batch.share import Share
from kernelagent.agent.batch.spending import Spending
from kernelagent.agent.batch.turns import Turns
from kernelagent.agent.llm.endpoint.client import Endpoint
from kernelagent.agent.llm.endpoint.settings import resolve
from kernelagent.agent.llm.interface import OutOfMoney, OutOfTime
from kernelagent.agent.observer import Observer
from kernelagent.agent.optimize import optimize_batch, resume
from kernelagent.agent.options import Author, Options, Target
from kernelagent.agent.replay import replay_batch
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Limits
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.batch.store import read_batch
from kernelagent.runs.exchange import EndpointSettings, Message, Request
from kernelagent.runs.record import Plan
from kernelagent.runs.store import open_run, read_run
from kernelagent.schema.settings import JudgeSettings

BATCH, CPU = Path("batch"), Target(device="cpu")
REQUEST = Request(id="001", number=1, messages=[Message(role="user", content="Go")])
DOLLAR = reply(NO_CODE, usage={"prompt_tokens": 0, "completion_tokens": 1_000_000})


class Cramped(Lent):
    """With room for one task, and a record of how many it was made to hold."""

    capacity = 1

    def __init__(self, evaluator, monkeypatch):
        super().__init__(evaluator, monkeypatch)
        self.held, self.most, self.name, self.frees = set(), 0, evaluator.machine.name, False

    def prepare(self, task):
        self.held.add(task.digest)
        self.most = max(self.most, len(self.held))
        return self.evaluator.prepare(task)

    def machine_for(self, task):
        return self.evaluator.machine.model_copy(update={"name": self.name})

    def release(self, task):
        self.held.remove(task.digest)
        if self.frees and task.source == TASK.source:
            self.evaluator.release(task)


@pytest.fixture
def cramped(evaluator, monkeypatch):
    monkeypatch.setenv("KERNELAGENT_PRICES", "0,1")
    return Cramped(evaluator, monkeypatch)


def author(server):
    return Author(endpoint=EndpointSettings(model="scripted", base_url=server.url))


def start(author, count=2, **limits):
    terms = {"settings": JudgeSettings(baseline="eager"), "limits": Limits(**limits), "dry_run": author is None}
    options = Options(target=CPU, author=author or Author(), run_dir=BATCH, **terms)
    return batch_result(optimize_batch(copies_of_the_task(count), options, Observer()))


def go_on(author, **limits):
    return batch_result(resume(BATCH, Options(target=CPU, author=author, limits=Limits(**limits)), Observer()))


def test_tasks_wait_for_replies_together_though_only_one_fits_the_evaluator(cramped):
    cramped.frees, both = True, threading.Barrier(2, timeout=300)

    def once_both_have_asked(request):
        return fenced(GOOD) if both.wait() else NO_CODE

    with ScriptedServer(once_both_have_asked) as server:
        result = start(author(server), attempts=1)
    assert sorted(task.state for task in result.tasks) == ["correct", "none_correct"]
    assert (cramped.most, cramped.held) == (1, set())


def test_samples_are_searches_of_their_own_on_one_judge(cramped, monkeypatch):
    released = []
    monkeypatch.setattr(cramped, "release", released.append)
    Path("replies").mkdir()
    write_replies(Path("replies/triple"), NO_CODE)
    write_replies(Path("replies/triple#2"), fenced(GOOD))
    status, output, _ = call("optimize", write_task(), "--samples", 3, "--replies", "replies", *QUICK, "--json")
    result = json.loads(output)
    assert (status, [bool(task["best"]) for task in result["tasks"]], released) == (0, [False, True, False], [TASK])
    assert result["pass_at"] == pytest.approx({"1": 1 / 3, "2": 2 / 3, "3": 1})
    assert result["fast_p_at"]["2"]["0"] == pytest.approx(2 / 3)
    assert json.loads(call("show", "latest", "triple#2", "--json")[1])["best"]["status"] == "ok"


def test_a_task_that_lands_on_another_kind_of_device_gets_a_new_bench(cramped):
    def move(request):
        cramped.name = "Another"
        return fenced(GOOD.replace("class ModelNew", "def (\nclass ModelNew"))

    with ScriptedServer(move) as server:
        (task,) = start(author(server), count=1, attempts=1).tasks
    assert (task.device, read_run(task.run).header.bench, len(task.attempts)) == ("Another", 2, 1)


def test_budgets_hold_for_each_task_and_in_total_across_resumes(cramped):
    with ScriptedServer(DOLLAR) as server:
        first = start(author(server), task_cost=2, max_cost=3)
        assert (first.stop, first.summary.overall.usage.cost_usd, len(server.requests)) == ("cost", 3, 3)
        second = go_on(author(server), max_cost=100)
    assert (second.stop, [len(task.attempts) for task in second.tasks], len(server.requests)) == ("done", [2, 2], 4)


def test_a_task_whose_files_ran_out_is_not_prepared_again_until_there_are_more(cramped):
    files = Author(replies=write_replies(Path("replies"), NO_CODE))
    assert start(files, count=1).tasks[0].stop == "replies"
    cramped.most = 0
    assert (go_on(files).stop, cramped.most) == ("done", 0)
    Path("replies/2.txt").write_text(NO_CODE)
    assert len(go_on(files).tasks[0].attempts) == 2


def test_once_a_total_is_spent_no_task_that_waits_for_the_device_is_prepared(evaluator, monkeypatch):
    lent = Lent(evaluator, monkeypatch)
    lent.slots = 1
    monkeypatch.setattr(Spending, "stop", property(lambda _: "minutes" if lent.prepared else None))
    result = start(Author(replies=write_replies(Path("replies"), NO_CODE)), count=3)
    assert (len(lent.prepared), [task.state for task in result.tasks].count("not_begun")) == (1, 2)


def test_our_own_failure_on_a_given_winner_fails_its_task_in_a_replay(evaluator, monkeypatch):
    watched = Watched(evaluator, lambda *_: verdict(2.0))
    Lent(watched, monkeypatch)
    (task,) = start(None, count=1).tasks
    with open_run(task.run) as store:
        store.save_verdict(store.save_candidate(Plan(number=1, round=0, goal="given"), GOOD), verdict(2.0))
    for outcome, state in [(2.0, "correct"), ("harness_error", "failed")]:
        watched.tamper = lambda *_, outcome=outcome: verdict(outcome)
        (task,) = replay_batch(read_batch(BATCH), CPU, Observer(), only_best=True, new_seeds=False).tasks
        assert (task.state, task.share_of_floor is not None) == (state, state == "correct")


def test_a_dry_run_asks_nothing_until_it_is_given_a_model_and_a_wrong_key_ends_it(cramped, monkeypatch):
    with ScriptedServer(error(401, "who?")) as server:
        monkeypatch.setenv("KERNELAGENT_MODEL", "scripted")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        (task,) = start(None, count=1).tasks
        assert (task.state, task.eager_ms > 0) == ("qualified", True)
        assert go_on(Author()).dry_run
        assert server.requests == []
        with pytest.raises(UsageError, match="OPENAI_API_KEY") as raised:
            go_on(author(server))
    assert "kernelagent resume batch" in raised.value.__notes__[0]


def test_a_task_is_not_released_under_a_call_that_outlasts_its_search(cramped):
    turns = Turns(cramped)
    with ExitStack() as late_call:
        with Share(turns, TASK) as share:
            share.prepare(TASK)
            late_call.enter_context(turns.turn(TASK))
        assert cramped.held == {TASK.digest}
    assert cramped.held == set()


def endpoint(server, **options):
    return Endpoint(resolve(author(server).endpoint, None), **options)


def test_a_rate_limit_uses_up_no_retry():
    with ScriptedServer(*[error(429, "slow down")] * 5, error(500, "oops"), NO_CODE) as server:  # noqa: SIM117
        with endpoint(server, delays=[0.001], patient=True) as llm:
            assert llm.complete(REQUEST).text == NO_CODE


def test_requests_side_by_side_do_not_overrun_the_total(monkeypatch):
    monkeypatch.setenv("KERNELAGENT_PRICES", "0,1")
    spending = Spending(Limits(max_cost=3.5), cost=1, seconds=0)
    with ScriptedServer(DOLLAR) as server, endpoint(server) as llm, ThreadPoolExecutor(8) as pool:
        asked = [pool.submit(spending.complete, llm, REQUEST, None) for _ in range(8)]
        refused = [isinstance(each.exception(), OutOfMoney) for each in asked]
    assert (sum(refused), len(server.requests), spending.stop) == (5, 3, "cost")


def test_the_total_time_ends_the_requests_under_way_and_those_that_wait_for_a_place():
    with ScriptedServer(hang()) as server, endpoint(server) as llm, ThreadPoolExecutor(3) as pool:
        spending = Spending(Limits(max_minutes=1, max_requests=1), cost=0, seconds=59)
        asked = [pool.submit(spending.complete, llm, REQUEST, None) for _ in range(3)]
        assert [type(each.exception()) for each in asked] == [OutOfTime] * 3
    assert len(server.requests) <= 1
