from pathlib import Path

import pytest
from sample_runs import GOOD, TASK

from kernelagent.agent.batch.export import file_names
from kernelagent.errors import UsageError
from kernelagent.tasks.discovery import find_tasks
from kernelagent.tasks.kernelbench import pair


def write(files):
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


def names(*places, **patterns):
    return [found.name for found in find_tasks([Path(place) for place in places], **patterns)]


def test_tasks_come_in_natural_order_and_other_files_are_skipped():
    tasks = ["kb/level2/2_a.py", "kb/level2/10_a.py", "kb/level10/2_a.py"]
    write(dict.fromkeys([*tasks, "kb/.git/task.py", "kb/old/task/task.py", "kb/notes.txt"], TASK.source))
    write({"kb/old/run.json": "{}", "kb/__init__.py": "", "kb/candidate.py": TASK.source + GOOD})
    write({"kb/script.py": "def main():\n    Model = 1\n"})
    Path("kb/level2/loop").symlink_to("..")
    assert names("kb") == tasks
    assert names("kb", "kb/level2", "kb/level2/2_a.py") == tasks


def test_half_a_task_is_a_helper_only_if_a_task_imports_it():
    model, inputs = TASK.source.split("def get_inputs")
    write({"t/base.py": model, "t/big.py": f"from base import *\ndef get_inputs{inputs}", "t/lonely.py": model})
    found = find_tasks([Path("t")])
    assert [(each.name, list(each.task.helpers)) for each in found] == [("t/big.py", ["base.py"]), ("t/lonely.py", [])]


def test_a_task_may_import_both_of_its_parts():
    model, inputs = TASK.source.split("def get_inputs")
    write({"t/net.py": model, "t/shapes.py": f"def get_inputs{inputs}", "t/whole.py": TASK.source})
    write({"t/joined.py": "from net import Model\nfrom shapes import get_inputs\n"})
    write({"t/script.py": "from whole import Model, get_inputs\n"})
    assert names("t") == ["t/joined.py", "t/whole.py"]


def test_another_programs_run_json_hides_no_task():
    write({"t/level3/run.json": '{"lr": 1}', "t/level3/a.py": TASK.source})
    assert names("t") == ["t/level3/a.py"]


def test_a_broken_file_is_reported_without_its_folder():
    write({"t/broken.py": "class Model(:", "t/fine.py": TASK.source})
    broken, fine = find_tasks([Path("t").absolute()])
    assert (broken.task, fine.error) == (None, None)
    assert broken.error.startswith("broken.py, line 1")


def test_folders_of_one_name_stay_apart():
    write(dict.fromkeys(["a/tasks/x.py", "b/tasks/x.py", "c/other/x.py"], TASK.source))
    assert names("a/tasks", "b/tasks", "c/other") == ["a/tasks/x.py", "b/tasks/x.py", "other/x.py"]


def test_patterns_fit_whole_parts_of_a_name():
    write(dict.fromkeys(["kb/level1/9_ReLU.py", "kb/level1/19_ReLU.py", "kb/level12/9_Conv.py"], TASK.source))
    assert names("kb", include=["level1"]) == ["kb/level1/9_ReLU.py", "kb/level1/19_ReLU.py"]
    assert names("kb", include=["9_*"], exclude=["*Conv*"]) == ["kb/level1/9_ReLU.py"]
    assert names("kb", include=["level1/19_ReLU", "9_Conv.py"]) == ["kb/level1/19_ReLU.py", "kb/level12/9_Conv.py"]
    with pytest.raises(UsageError, match="leave none"):
        names("kb", include=["level"])


def sample(level, problem, number=0):
    return Path(f"out/level_{level}_problem_{problem}_sample_{number}_kernel.py")


def test_candidates_go_to_their_level_and_problem():
    write(dict.fromkeys([sample(1, 19, 10), sample(1, 19, 2), "out/eval_results.json"], ""))
    paired = pair(["kb/level1/1_A.py", "kb/level1/19_B.py", "kb/level2/19_C.py"], [Path("out")])
    assert paired == {"kb/level1/1_A.py": [], "kb/level1/19_B.py": [sample(1, 19, 2), sample(1, 19, 10)]}
    assert list(pair(["mine/19_B.py"], [Path("out")])) == ["mine/19_B.py"]


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [(["level1/1_A.py"], "has no task"), (["a/1_A.py", "b/1_A.py"], "fits both"), (["a/1_A.py"], "several levels")],
)
def test_a_candidate_is_never_judged_against_a_guess(tasks, cause):
    write(dict.fromkeys([sample(1, 1), sample(2, 1)], ""))
    with pytest.raises(UsageError, match=cause):
        pair(tasks, [Path("out")])


def test_exports_take_kernelbenchs_names_where_those_are_unique():
    tasks = ["level1/19_A.py", "a/level2/1_B.py", "b/level2/1_B.py", "mine/c.py"]
    others = ["a/level2/1_B_fast.py", "b/level2/1_B_fast.py", "mine/c_fast.py"]
    assert list(file_names(tasks, "plain").values()) == [sample(1, 19).name, *others]
    assert list(file_names(tasks, "module").values()) == ["level1/19_A_fast.py", *others]
    samples = ["level1/19_A.py#2", "c.py#2"]
    assert list(file_names(samples, "plain").values()) == [sample(1, 19, 1).name, "c_2_fast.py"]
