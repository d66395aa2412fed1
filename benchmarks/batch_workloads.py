"""Runs a batch for batch_throughput.py."""

import json
import subprocess
import sys
from pathlib import Path


def fenced(code: str) -> str:
    return f"```python\n{code}```\n"


def write_replies(folder: Path, replies: list[str]) -> Path:
    folder.mkdir(parents=True)
    for number, reply in enumerate(replies, 1):
        (folder / f"{number}.txt").write_text(reply)
    return folder


def kernelagent(*arguments: object) -> dict:
    command = [sys.executable, "-m", "kernelagent", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def require_all_ok(result: dict, attempts: int) -> None:
    for task in result["tasks"]:
        assert [verdict["status"] for verdict in task["attempts"]] == ["ok"] * attempts, task
