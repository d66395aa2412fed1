"""The search, with the real evaluator, store and HTTP client."""

import errno
import itertools
import os
import threading
from pathlib import Path

import pytest
from sample_runs import GOOD, NO_CODE, SLOW, TASK, WRONG, Watched, candidate, fenced, header
from scripted_server import ScriptedServer, error, hang, reply

from kernelagent.agent.authors import open_authors
from kernelagent.agent.evaluators import prepare
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Author
from kernelagent.agent.search.loop import search
from kernelagent.errors import EndpointError, MachineError, UsageError
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Budget
from kernelagent.runs.store import create_run, open_run, read_run
from kernelagent.schema.verdict import Verdict

RUN = Path("run")


class Notes(Observer, list):
    note = list.append


def go(server, evaluator, budget, notes=None, folder=RUN, **settings):
    """Starts the run, or goes on with it."""
    evaluator = evaluator if isinstance(evaluator, Watched) else Watched(evaluator)
    observer = Notes() if notes is None else notes
    author = Author(endpoint=EndpointSettings(model="scripted", base_url=server.url, **settings))
    with open_authors(author, observer, cost_limit=budget.max_cost) as (endpoint, llm_for, _):
        if not (folder / "run.json").exists():
            with create_run(folder, header(budget=budget, endpoint=endpoint), TASK, prepare(evaluator, TASK, observer)):
                pass
        with open_run(folder) as store:
            store.save_header(budget=budget, stop=None)
            search(store, llm_for(TASK.filename), evaluator, observer)
    assert read_run(folder) == store.run
    return store.run


def statuses(run):
    return [attempt.result.status for attempt in run.attempts]


def prompt(server, index):
    return "\n".join(message["content"] for message in server.requests[index].body["messages"])


def test_a_failure_is_repaired_then_improved_and_the_winner_is_measured_again(evaluator):
    watched = Watched(evaluator, tracing=True)
    with ScriptedServer(fenced(WRONG), fenced(SLOW), fenced(GOOD)) as server:
        run = go(server, watched, Budget(attempts=3))
    assert statuses(run) == ["wrong", "ok", "ok"]
    assert [attempt.parent for attempt in run.attempts] == [None, "001", "002"]
    assert WRONG in prompt(server, 1) and run.attempts[0].verdict.message.strip() in prompt(server, 1)
    assert [call[:2] for call in watched.calls] == [(WRONG, False), (SLOW, False), (GOOD, False), (GOOD, True)]
    assert len({seed for _, _, seed in watched.calls}) == 4
    assert watched.quick == [True, True, True, False]
    assert (run.best.id, run.best.result.seed, run.header.stop) == ("003", watched.calls[-1][2], "attempts")
    assert (RUN / "best.py").read_text() == GOOD
    assert watched.traced == [None, SLOW]
    assert [each.trace is not None for each in (run.bench, *run.attempts)] == [True, False, True, False]


def test_a_round_is_asked_at_once_and_its_code_is_judged_once(evaluator):
    watched, together = Watched(evaluator), threading.Barrier(2, timeout=120)

    def once_both_have_asked(request):
        return fenced(f"# Idea: {'the same' if together.wait() else 'no other'}\n\n{WRONG}")

    with ScriptedServer(once_both_have_asked, once_both_have_asked, NO_CODE) as server:
        run = go(server, watched, Budget(attempts=4))
    assert (statuses(run), len(watched.calls)) == (["wrong", "wrong", "no_code", "no_code"], 1)
    assert "same code as attempt 001" in run.attempts[1].verdict.message
    assert [attempt.parent for attempt in run.attempts] == [None, None, "001", "001"]
    assert prompt(server, 0) != prompt(server, 1)


def test_candidates_are_judged_side_by_side_where_the_device_has_the_slots(evaluator):
    together, serial = threading.Barrier(2, timeout=120), itertools.count()

    def once_both_have_begun(source, sanitize):
        together.wait()
        return source

    watched = Watched(evaluator, once_both_have_begun)
    watched.slots = 2
    steps = [lambda _: fenced(candidate(factor=4 + next(serial)))] * 2
    with ScriptedServer(*steps, NO_CODE) as server:
        assert statuses(go(server, watched, Budget(attempts=4)))[:2] == ["wrong", "wrong"]


def test_a_half_answered_round_resumes_as_the_same_round_under_another_budget(evaluator):
    with ScriptedServer(error(402, "Insufficient Balance"), error(402, "Insufficient Balance"), NO_CODE) as server:
        with pytest.raises(EndpointError):
            go(server, evaluator, Budget(attempts=8))
        requests = [attempt.request for attempt in read_run(RUN).attempts]
        assert (len(read_run(RUN).answered), len(requests)) == (1, 3)
        run = go(server, evaluator, Budget(attempts=2))
        assert (run.header.stop, len(run.answered), len(run.pending), len(server.requests)) == ("attempts", 2, 1, 4)
        run = go(server, evaluator, Budget(attempts=4))
    assert [attempt.request for attempt in run.attempts[:3]] == requests
    assert ([attempt.round for attempt in run.answered], len(server.requests)) == ([1, 1, 1, 2], 6)


def test_a_search_that_has_stalled_goes_on_when_it_is_given_more(evaluator):
    with ScriptedServer(NO_CODE) as server:
        for attempts, requests in [(30, 12), (30, 12), (29, 12), (40, 24)]:
            assert go(server, evaluator, Budget(attempts=attempts)).header.stop == "stalled"
            assert len(server.requests) == requests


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
    monkeypatch.setattr(os, "fsync", lambda _: None)  # The process lives on, and with it what it wrote.
    for writes in itertools.count(1):
        folder, left = Path(f"run-{writes}"), iter(range(writes - 1, -1, -1))

        def rename_and_die(path, target, left=left, folder=folder):
            rename(path, target)
            if folder.name in path.parts and next(left, None) == 0:
                raise Killed

        monkeypatch.setattr(Path, "replace", rename_and_die)
        with ScriptedServer(NO_CODE) as server:
            try:
                go(server, evaluator, Budget(attempts=4), folder=folder)
                break
            except Killed:
                run = go(server, evaluator, Budget(attempts=4), folder=folder)
        assert (statuses(run), len(server.requests)) == (["no_code"] * 4, 4)
        assert [attempt.round for attempt in run.attempts] == [1, 1, 2, 3]
    assert writes > 20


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
        go(server, evaluator, Budget(attempts=1), context=2800)
        go(server, evaluator, Budget(attempts=1), folder=Path("unlimited"))
    assert len(prompt(server, 0)) <= 3 * 1400 < len(prompt(server, 1))


def test_a_context_that_nothing_fits(evaluator):
    with ScriptedServer(OVERFLOW) as server, pytest.raises(UsageError, match=r"shortest request.*--context"):
        go(server, evaluator, Budget())
