import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from kernelagent.sandbox.build.cache import RECENT, Cache

KILLED_WRITER = """
import os, pathlib, sys
from kernelagent.sandbox.build.cache import Cache
cache = Cache(pathlib.Path(sys.argv[1]), 100)
with cache.lock("key"), cache.writing("key") as entry:
    (entry / "file").write_text("half")
    os.kill(os.getpid(), 9)
"""


def put(cache, key, text="0123456789"):
    with cache.writing(key) as entry:
        (entry / "file").write_text(text)


def age(path, seconds):
    os.utime(path, (time.time() - RECENT - seconds,) * 2)


def test_a_killed_writer_leaves_no_entry_and_no_lock(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path]).returncode == -signal.SIGKILL
    cache = Cache(tmp_path, 100)
    assert cache.find("key") is None
    (draft,) = tmp_path.glob(".draft-*")
    age(draft, 1)
    with cache.lock("key"):
        put(cache, "key", "whole")
    assert (cache.find("key") / "file").read_text() == "whole"
    assert not draft.exists()


def test_writers_of_one_key_leave_one_whole_entry(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: put(Cache(tmp_path, 10**6), "key", str(n % 10) * 1000), range(32)))
    assert [path.name for path in tmp_path.iterdir()] == ["key"]
    text = (tmp_path / "key" / "file").read_text()
    assert text == text[0] * 1000


def test_the_least_recently_used_go_first_and_recent_ones_never(tmp_path):
    cache = Cache(tmp_path, 35)
    for key in "abcde":
        put(cache, key)
    assert all(map(cache.find, "abcde"))
    for seconds, key in enumerate("edcba", start=1):
        age(tmp_path / key, seconds)
    cache.find("a")
    put(cache, "f")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "e", "f"]
