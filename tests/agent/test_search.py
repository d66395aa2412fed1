"""The search, with the real evaluator, store and HTTP client."""

import errno
import itertools
import os
from pathlib import Path

import pytest
from sample_runs import GOOD, NO_CODE, SLOW, TASK, WRONG, fenced, header
from scripted_server import ScriptedServer, error, hang, reply

from kernelagent.agent.authors import open_llm
from kernelagent.agent.evaluators import prepare
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author
from kernelagent.agent.search import search
from kernelagent.errors import EndpointError, MachineError, UsageError
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Budget
from kernelagent.runs.store import create_run, open_run, read_run
from kernelagent.sandbox.verdict import Verdict

RUN = Path("run")


class Notes(Observer, list):
    note = list.append


class Watched:
    """The real evaluator, with a record of its calls. `tamper` may give a source or a verdict to use instead."""

    def __init__(self, evaluator, tamper=lambda source, sanitize: source):
        self.evaluator, self.tamper, self.calls = evaluator, tamper, []

    def __getattr__(self, name):
        return getattr(self.evaluator, name)

    def evaluate(self, task, source, seed, *, sanitize=False, **rest):
        self.calls.append((source, sanitize, seed))
        instead = self.tamper(source, sanitize)
        if isinstance(instead, Verdict):
            return instead
        return self.evaluator.evaluate(task, instead, seed, sanitize=sanitize, **rest)


def go(server, evaluator, budget, notes=None, folder=RUN, **settings):
    """Starts the run, or goes on with it."""
    observer = Notes() if notes is None else notes
    author = Author(endpoint=EndpointSettings(model="scripted", base_url=server.url, **settings))
    with open_llm(author, budget, observer) as (llm, endpoint):
        if not (folder / "run.json").exists():
            with create_run(folder, header(budget=budget, endpoint=endpoint), TASK, prepare(evaluator, TASK, observer)):
                pass
        with open_run(folder) as store:
            search(store, llm, evaluator, observer)
    assert read_run(folder) == store.run
    return store.run


def statuses(run):
    return [attempt.result.status for attempt in run.attempts]


def prompt(server, index):
    return "\n".join(message["content"] for message in server.requests[index].body["messages"])


def test_a_failure_is_repaired_then_improved_and_the_winner_is_measured_again(evaluator):
    watched = Watched(evaluator)
    with ScriptedServer(fenced(WRONG), fenced(SLOW), NO_CODE, fenced(GOOD), fenced(SLOW)) as server:
        run = go(server, watched, Budget(attempts=5))
    assert statuses(run) == ["wrong", "ok", "no_code", "ok", "ok"]
    assert [attempt.parent for attempt in run.attempts] == [None, "001", "002", "002", "004"]
    assert WRONG in prompt(server, 1) and run.attempts[0].verdict.message.strip() in prompt(server, 1)
    assert "Your last reply gave no candidate" in prompt(server, 3)
    assert "same code as attempt 002" in run.attempts[4].verdict.message
    assert [call[:2] for call in watched.calls] == [(WRONG, False), (SLOW, False), (GOOD, False), (GOOD, True)]
    assert len({seed for _, _, seed in watched.calls}) == 4
    assert (run.best.id, run.best.result.seed, run.header.stop) == ("004", watched.calls[-1][2], "attempts")
    assert (RUN / "best.py").read_text() == GOOD


def test_a_winner_that_fails_its_second_check_gives_way_and_so_does_its_copy(evaluator):
    watched = Watched(evaluator, lambda source, sanitize: WRONG if sanitize and source == GOOD else source)
    with ScriptedServer(fenced(SLOW), fenced(GOOD)) as server:
        run = go(server, watched, Budget(attempts=3))
    assert statuses(run) == ["ok", "wrong", "wrong"]
    assert run.best.recheck.status == "ok"
    assert (RUN / "best.py").read_text() == SLOW


def test_our_own_failure_stops_the_run_and_is_judged_again(evaluator):
    broken = Watched(evaluator, lambda *_: Verdict(status="harness_error", message="The judge was lost."))
    with ScriptedServer(fenced(WRONG), NO_CODE) as server:
        with pytest.raises(MachineError, match="no fault of its own"):
            go(server, broken, Budget(attempts=2))
        assert (statuses(read_run(RUN)), len(server.requests)) == (["harness_error"], 1)
        run = go(server, evaluator, Budget(attempts=2))
    assert (statuses(run), len(server.requests)) == (["wrong", "no_code"], 2)
    assert "judge was lost" not in prompt(server, 1)


def test_after_an_outage_only_the_unanswered_request_is_sent_again(evaluator):
    with ScriptedServer(NO_CODE, error(402, "Insufficient Balance"), NO_CODE) as server:
        with pytest.raises(EndpointError):
            go(server, evaluator, Budget(attempts=2))
        assert statuses(go(server, evaluator, Budget(attempts=2))) == ["no_code", "no_code"]
    assert len(server.requests) == 3
    assert prompt(server, 0) != prompt(server, 1) == prompt(server, 2)


def test_a_full_disk_shows_before_a_reply_is_paid_for(evaluator, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with ScriptedServer(NO_CODE) as server, pytest.raises(MachineError, match="No space left"):
        monkeypatch.setattr(os, "posix_fallocate", full)
        go(server, evaluator, Budget())
    assert server.requests == []


class Killed(BaseException):
    pass


def test_a_kill_after_any_write_loses_no_reply(evaluator, monkeypatch):
    rename = Path.replace
    for writes in itertools.count(1):
        folder, left = Path(f"run-{writes}"), iter(range(writes - 1, -1, -1))

        def rename_and_die(path, target, left=left, folder=folder):
            rename(path, target)
            if folder.name in path.parts and next(left, None) == 0:
                raise Killed

        monkeypatch.setattr(Path, "replace", rename_and_die)
        with ScriptedServer(NO_CODE) as server:
            try:
                go(server, evaluator, Budget(attempts=2), folder=folder)
                break
            except Killed:
                run = go(server, evaluator, Budget(attempts=2), folder=folder)
        assert (statuses(run), len(server.requests)) == (["no_code", "no_code"], 2)
    assert writes > 10


def test_the_cost_budget(evaluator, monkeypatch):
    with ScriptedServer(reply(NO_CODE, usage={"prompt_tokens": 10**6, "completion_tokens": 10**6})) as server:
        with pytest.raises(UsageError, match="KERNELAGENT_PRICES"):
            go(server, evaluator, Budget(max_cost=5))
        monkeypatch.setenv("KERNELAGENT_PRICES", "1,2")
        run = go(server, evaluator, Budget(max_cost=5))
    assert (run.header.stop, run.usage.cost_usd, len(server.requests)) == ("cost", 6, 2)


def test_the_time_budget_ends_a_reply_that_never_would(evaluator):
    with ScriptedServer(hang("Let me think")) as server:
        run = go(server, evaluator, Budget(max_minutes=0.01))
    assert (run.header.stop, run.attempts) == ("minutes", [])
    assert run.header.seconds >= 0.6


def test_repeated_cut_offs_name_the_setting(evaluator):
    with ScriptedServer(reply("Let me think about", finish="length")) as server:
        go(server, evaluator, Budget(attempts=1), once := Notes(), Path("once"), max_tokens=50)
        go(server, evaluator, Budget(attempts=2), twice := Notes(), max_tokens=50)
    assert not any("--max-tokens" in note for note in once)
    assert any("Raise --max-tokens (now 50)" in note for note in twice)


OVERFLOW = error(400, "This model's maximum context length is 1024 tokens.", "context_length_exceeded")


def test_a_request_that_overflows_is_shortened_and_the_one_answered_is_stored(evaluator):
    with ScriptedServer(OVERFLOW, NO_CODE) as server:
        run = go(server, evaluator, Budget(attempts=1))
    assert len(prompt(server, 1)) < len(prompt(server, 0))
    assert [message.model_dump() for message in run.attempts[0].request.messages] == server.requests[1].body["messages"]


def test_a_context_that_is_given_leaves_room_for_the_reply(evaluator):
    with ScriptedServer(NO_CODE) as server:
        go(server, evaluator, Budget(attempts=1), context=2200)
    assert len(prompt(server, 0)) <= 3 * 1100


def test_a_context_that_nothing_fits(evaluator):
    with ScriptedServer(OVERFLOW) as server, pytest.raises(UsageError, match=r"shortest request.*--context"):
        go(server, evaluator, Budget())
