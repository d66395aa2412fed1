import errno
import json
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from sample_runs import TASK, add_attempt, bench, files_of, header, stored_run, verdict

from kernelagent.errors import MachineError, UsageError
from kernelagent.runs.catalog import find_run, new_folder, read_stored_runs
from kernelagent.runs.exchange import EndpointSettings, Reply, Request
from kernelagent.runs.layout import LOCK
from kernelagent.runs.record import Plan
from kernelagent.runs.store import create_run, open_run, read_run
from kernelagent.schema.task import Task

RUN = Path("run")


def test_what_is_read_is_what_was_stored_even_after_a_move(tmp_path):
    task = Task(filename="a task.py", source="import parts.one\n", helpers={"parts/one.py": "x = 'é'\n"})
    with create_run(tmp_path / "here", header(task), task, bench()) as store:
        add_attempt(store, "wrong")
        store.save_recheck(add_attempt(store, 2.0), verdict(1.9))
    moved = Path(shutil.move(tmp_path / "here", tmp_path / "there"))
    assert read_run(moved) == store.run.model_copy(update={"folder": moved})
    assert (moved / "best.py").read_text() == store.run.attempts[1].code
    assert not any(str(tmp_path).encode() in content for content in files_of(moved).values())


def test_credentials_in_the_url_are_not_stored():
    stored_run(RUN, endpoint=EndpointSettings(model="m", base_url="http://me:hunter2@127.0.0.1:1/v1?key=hunter2"))
    assert "hunter2" not in (RUN / "run.json").read_text()


def test_only_a_significant_gain_takes_the_lead():
    assert stored_run("noise", 2.0, 2.03, "wrong").best.id == "001"
    assert stored_run("gain", 2.0, 2.03, 2.05, 1.0).best.id == "003"


def test_a_winner_that_fails_its_recheck_gives_way():
    stored_run(RUN, 1.5, 2.0)
    with open_run(RUN) as store:
        store.save_recheck(store.run.attempts[1], verdict("wrong"))
        assert (RUN / "best.py").read_text() == store.run.attempts[0].code
        store.save_recheck(store.run.attempts[0], verdict("wrong"))
    assert read_run(RUN).best is None
    assert not (RUN / "best.py").exists()


def test_verdicts_of_another_bench_are_kept_but_do_not_count():
    stored_run(RUN, 2.0)
    with open_run(RUN) as store:
        store.change_bench(bench(baselines_ms={"eager": 9.0}))
    run = read_run(RUN)
    assert (run.best, run.attempts[0].verdict, run.preparation.eager_ms) == (None, None, 9.0)
    assert (RUN / "attempts/001/verdict-1.json").exists()


def test_a_second_writer_is_refused_and_a_reader_is_not():
    stored_run(RUN, 2.0)
    with open_run(RUN):
        with pytest.raises(UsageError, match="Another process"), open_run(RUN):
            pass
        assert read_run(RUN).best.id == "001"
    with open_run(RUN) as store:
        assert store.run.best.id == "001"


@pytest.mark.parametrize("theirs", ["notes.txt", "task/mine.py", "run.json"])
def test_someone_elses_folder_is_left_alone(theirs):
    (RUN / theirs).parent.mkdir(parents=True)
    (RUN / theirs).write_text("mine")
    with pytest.raises(UsageError, match="--run-dir"):
        stored_run(RUN)
    assert files_of(RUN) == {theirs: b"mine"}


def test_a_folder_left_by_a_kill_before_the_run_began_is_used_again():
    (RUN / "task").mkdir(parents=True)
    (RUN / LOCK).touch()
    assert stored_run(RUN).task == TASK


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_leaves_the_old_content(monkeypatch):
    stored_run(RUN, 2.0)
    before = files_of(RUN)
    monkeypatch.setattr(os, "fsync", full_disk)
    with open_run(RUN) as store, pytest.raises(MachineError, match="No space left"):
        store.save_header(stop="cost")
    assert files_of(RUN) == before
    assert store.run.header.stop is None


def test_a_reply_goes_into_space_that_was_taken_before_it_was_asked_for():
    with create_run(RUN, header(), TASK, bench()) as store:
        attempt = store.save_request(Plan(number=1, round=1, goal="first"), Request(id="001", number=1, messages=[]))
        with store.room_for_reply(attempt):
            reserved = (RUN / "attempts/001/.reply.json.draft").stat()
            store.save_reply(attempt, Reply(text="half a pair: \ud83d"))
    assert reserved.st_size >= 1 << 20
    assert (RUN / "attempts/001/reply.json").stat().st_ino == reserved.st_ino
    assert read_run(RUN).attempts[0].reply.text == "half a pair: ?"


def edit_header(**changes):
    (RUN / "run.json").write_text(json.dumps(json.loads((RUN / "run.json").read_text()) | changes))


def replace(name, make):
    shutil.move(RUN / name, "outside")
    make(RUN / name)


DAMAGE = {
    "Upgrade kernelagent": lambda: edit_header(format=99, settings="of a new shape"),
    "run.json is damaged": lambda: (RUN / "run.json").write_text('{"form'),
    "not a run": lambda: (RUN / "run.json").unlink(),
    "outside the folder": lambda: edit_header(task="../../secret.py"),
    "lies outside": lambda: edit_header(helpers=["../run.json"]),
    "1.json is damaged: it is missing": lambda: (RUN / "benches/1.json").unlink(),
    "plan.json is damaged: it is missing": lambda: (RUN / "attempts/001/plan.json").unlink(),
    "reply.json is damaged: it is missing": lambda: (RUN / "attempts/001/reply.json").unlink(),
    "candidate.py is damaged: it is missing": lambda: (RUN / "attempts/001/candidate.py").unlink(),
    "not UTF-8": lambda: (RUN / "attempts/001/candidate.py").write_bytes(b"\xff\xfe"),
    "belongs to attempt 001": lambda: (RUN / "attempts/001").rename(RUN / "attempts/002"),
    "triple.py is damaged: it is a link": lambda: replace("task/triple.py", lambda p: p.symlink_to("../../outside")),
    "attempts is damaged: it is a link": lambda: replace("attempts", lambda p: p.symlink_to("../outside")),
    "not a plain file": lambda: replace("attempts/001/reply.json", os.mkfifo),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_run_gives_its_cause(cause):
    stored_run(RUN, 2.0)
    Path("secret.py").write_text("secret")
    DAMAGE[cause]()
    with pytest.raises(UsageError, match=cause):
        read_run(RUN)


@pytest.mark.parametrize("kind", ["verdict", "recheck", "sweep", "trace"])
@pytest.mark.parametrize("content", [b"{}{", b"\xff"])
def test_a_damaged_measurement_is_named_and_taken_again(kind, content):
    stored_run(RUN, 2.0, 3.0)
    (RUN / f"attempts/002/{kind}-1.json").write_bytes(content)
    with open_run(RUN) as store:
        damaged = store.run.attempt("002")
        assert store.run.best.id == "001" and not damaged.judged
        assert f"attempts/002/{kind}-1.json is damaged" in damaged.result.message
        store.save_verdict(damaged, verdict(4.0))
    assert read_run(RUN).best.result.timing.speedup == 4.0


@pytest.mark.parametrize("name", ["best.py", ".best.py.draft", LOCK])
def test_nothing_is_written_through_a_link(name):
    stored_run(RUN, 2.0)
    Path("theirs").write_text("theirs")
    (RUN / name).unlink(missing_ok=True)
    (RUN / name).symlink_to("../theirs")
    with pytest.raises(UsageError, match="it is a link"), open_run(RUN) as store:
        store.save_best()
    assert Path("theirs").read_text() == "theirs"


def test_a_run_is_found_by_path_prefix_or_as_the_latest():
    for name, year in [("softmax-1", 2022), ("softmax-12", 2020), ("norm-1", 2021)]:
        stored_run(Path("runs", name), created=datetime(year, 1, 1, tzinfo=UTC))
    stored_run("elsewhere")
    found = {name: str(find_run(name)) for name in ["latest", "no", "softmax-1", "runs/norm", "elsewhere"]}
    assert list(found.values()) == ["runs/softmax-1", "runs/norm-1", "runs/softmax-1", "runs/norm-1", "elsewhere"]
    for name, cause in [("soft", "fits 2 runs"), ("conv", "no run 'conv'"), ("", "no run")]:
        with pytest.raises(UsageError, match=cause):
            find_run(name)


def test_a_damaged_run_hides_no_other_and_is_not_passed_over():
    stored_run("runs/old", created=datetime(2020, 1, 1, tzinfo=UTC))
    (stored_run("runs/new").folder / "run.json").write_text("")
    assert [type(run).__name__ for run in read_stored_runs().values()] == ["Run", "Damaged"]
    assert find_run("latest").name == "new"


def test_runs_begun_in_the_same_second_get_folders_of_their_own():
    assert len({new_folder("task") for _ in range(3)}) == 3
