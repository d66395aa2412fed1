"""The real loop on a bundled task, with stored replies in place of a model."""

import os
from pathlib import Path

from kernelagent.agent.llm.stored_replies import StoredReplies
from kernelagent.agent.observer import Observer
from kernelagent.agent.optimize import optimize
from kernelagent.agent.options import Author, Options
from kernelagent.errors import UsageError
from kernelagent.runs.batch.record import Limits
from kernelagent.runs.record import Run
from kernelagent.sandbox.devices.gpus import choose
from kernelagent.tasks import bundled

FOLDER = Path("kernelagent-demo")
TASK = FOLDER / bundled.DEMO_TASK.name


def demo(options: Options, observer: Observer) -> Run:
    """It runs the task as shipped, since the replies would not fit a copy that the user has edited."""
    replies = bundled.DEMO_REPLIES / ("cuda" if choose(options.target.device) else "cpu")
    leave_tasks()
    observer.note(
        "No model is called: the replies were model-written for this demo, the first with a deliberate mistake. "
        "Every build, check and time is real."
    )
    stored = {"author": Author(replies=replies), "limits": Limits(attempts=StoredReplies(replies).limit)}
    return optimize(bundled.DEMO_TASK, options.model_copy(update=stored), observer)


def leave_tasks() -> None:
    """Copies the bundled tasks for the user to edit. A file that is there already is theirs."""
    try:
        FOLDER.mkdir(exist_ok=True)
        for task in bundled.task_files():
            if not os.path.lexists(FOLDER / task.name):
                (FOLDER / task.name).write_bytes(task.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot write ./{FOLDER}: {error.strerror}. Run the demo from another folder.") from None
