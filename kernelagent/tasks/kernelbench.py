"""KernelBench's names: sample 0 for `level1/19_ReLU.py` is `level_1_problem_19_sample_0_kernel.py`."""

import re
from collections.abc import Sequence
from pathlib import Path

from kernelagent.errors import UsageError
from kernelagent.tasks.discovery import natural_order, split_sample

EXAMPLE = "level_1_problem_19_sample_0_kernel.py"
_CANDIDATE = re.compile(r"level_([0-9]+)_problem_([0-9]+)_sample_[0-9]+_kernel\.py")


def numbers(task: str) -> tuple[int | None, int | None]:
    """The level in the name of the task's folder, and the number that its file's name starts with."""
    folder, _, file = task.rpartition("/")
    level = re.search(r"(?:^|/)level_?([0-9]{1,9})$", folder)
    problem = re.match(r"([0-9]{1,9})[_.]", file)
    return int(level[1]) if level else None, int(problem[1]) if problem else None


def candidate_name(task: str) -> str | None:
    (level, problem), sample = numbers(task), (split_sample(task)[1] or 1) - 1
    return None if level is None or problem is None else f"level_{level}_problem_{problem}_sample_{sample}_kernel.py"


def pair(tasks: Sequence[str], folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Each task's candidates, by sample. A folder of tasks for which there is none at all is left out."""
    known = {task: numbers(task) for task in tasks}
    paired: dict[str, list[Path]] = {task: [] for task in tasks}
    for folder in folders:
        for file, level, problem in _candidates(folder):
            fitting = [task for task in tasks if known[task] == (level, problem)]
            fitting = fitting or [task for task in tasks if known[task] == (None, problem)]
            if len(fitting) > 1:
                raise UsageError(f"{file} fits both {fitting[0]} and {fitting[1]}. Give a folder with only one.")
            if not fitting:
                raise UsageError(f"{file} has no task: none is named like level{level}/{problem}_*.py.")
            paired[fitting[0]].append(file)
    _require_one_level_each(paired)
    tried = {Path(task).parent for task, files in paired.items() if files}
    return {task: files for task, files in paired.items() if Path(task).parent in tried}


def _candidates(folder: Path) -> list[tuple[Path, int, int]]:
    try:
        files = list(folder.iterdir()) if folder.is_dir() else [folder]
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    files.sort(key=lambda file: natural_order(file.name))
    named = [(file, _CANDIDATE.fullmatch(file.name)) for file in files if file.is_file()]
    if not (found := [(file, int(match[1]), int(match[2])) for file, match in named if match]):
        raise UsageError(f"With a folder of tasks, candidates are named like {EXAMPLE}, and {folder} has none.")
    return found


def _require_one_level_each(paired: dict[str, list[Path]]) -> None:
    for task, files in paired.items():
        if len({file.name.split("_")[1] for file in files}) > 1:
            raise UsageError(f"Candidates of several levels fit {task}. Name its folder for its level, like level1.")
