"""Tasks and helpers that are symbolic links."""

from pathlib import Path

import pytest

from kernelagent.errors import TaskError
from kernelagent.tasks.discovery import find_tasks
from kernelagent.tasks.files import read_task

TASK = "from blocks import Model\nCONFIG = 'config.json'\ndef get_inputs(): ...\n"
BLOCKS = "class Model: ...\n"


def lay_out(files, links):
    for name in {**files, **links}:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(name).write_text(text)
    for name, target in links.items():
        Path(name).symlink_to(target)


def test_links_to_python_files_and_to_data_in_the_folder_are_followed():
    files = {"t/task.py": TASK, "lib/layers.py": BLOCKS, "t/configs/small.json": "{}"}
    lay_out(files, {"t/blocks.py": "../lib/layers.py", "t/config.json": "configs/small.json"})
    assert read_task(Path("t/task.py")).helpers == {"blocks.py": BLOCKS, "config.json": "{}"}


def test_a_link_to_a_task_brings_the_helpers_beside_the_task():
    lay_out({"real/a.py": TASK, "real/blocks.py": BLOCKS, "real/config.json": "{}"}, {"t/task.py": "../real/a.py"})
    task = read_task(Path("t/task.py"))
    assert (task.filename, task.helpers) == ("task.py", {"blocks.py": BLOCKS, "config.json": "{}"})


def test_a_link_to_hidden_data_is_not_followed():
    lay_out({"t/task.py": TASK, "t/.keys.json": "{}"}, {"t/config.json": ".keys.json"})
    assert read_task(Path("t/task.py")).helpers == {}


@pytest.mark.parametrize(
    ("link", "target", "cause"),
    [
        ("blocks.py", "../.env", "blocks.py is a link to .env, which is no .py file"),
        ("blocks.py", "../moved.py", "blocks.py is a link to moved.py, which does not exist"),
        ("blocks", "../moved", "blocks is a link to moved, which does not exist"),
        ("blocks.py", "blocks.py", "blocks.py is a link to blocks.py, which does not exist"),
    ],
)
def test_a_link_to_keys_or_to_nothing_is_named(link, target, cause):
    lay_out({"t/task.py": TASK, ".env": "OPENAI_API_KEY='sk-1'\n"}, {f"t/{link}": target})
    with pytest.raises(TaskError, match=cause):
        read_task(Path("t/task.py"))
    (found,) = find_tasks([Path("t")])
    assert found.error.startswith(cause)
