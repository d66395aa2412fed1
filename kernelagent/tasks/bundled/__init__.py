"""Tasks to try, and the demo's replies. The task files are data here: only the sandbox runs them."""

from pathlib import Path

FOLDER = Path(__file__).parent
DEMO_TASK = FOLDER / "residual_norm.py"
DEMO_REPLIES = FOLDER / "replies"
"""One folder of replies for each kind of device."""


def task_files() -> list[Path]:
    return sorted(FOLDER.glob("[!_]*.py"))
