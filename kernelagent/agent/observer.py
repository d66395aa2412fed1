"""How the work tells a view what is happening."""

from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import TaskResult
from kernelagent.runs.record import Attempt, Run
from kernelagent.schema.verdict import Verdict
from kernelagent.schema.workload import Survey


class Observer:
    """This one ignores everything. All but `started` may be called from any thread."""

    def started(self, stored: Run | Batch, tasks: int = 1) -> None:
        """Its folder exists, and so many of its tasks are to be worked on. It is kept up to date from here on."""

    def surveyed(self, survey: Survey) -> None:
        """A workload's baseline and blocks are known."""

    def stage(self, text: str) -> None:
        """What is being waited for."""

    def writing(self, id: str, characters: int) -> None:
        """A reply is arriving."""

    def note(self, text: str) -> None:
        """Something that the user should know. The same note may come many times."""

    def judged(self, attempt: Attempt, task: str = "") -> None:
        """The attempt has a new verdict, or its recheck. In a batch, `task` is the name of its task."""

    def checked(self, verdict: Verdict) -> None:
        """A verdict of `check`. They come in the order given."""

    def task_ended(self, result: TaskResult) -> None:
        """A task of a batch has had its turn."""


class TaskObserver(Observer):
    """Passes on what one task of a batch tells, but for its stages: among many tasks they are noise."""

    def __init__(self, task: str, batch: Observer) -> None:
        self._task, self._batch = task, batch
        self.verdicts: list[Verdict] = []
        """Of `check`. They are held back, to be passed on in the order of the tasks."""

    def checked(self, verdict: Verdict) -> None:
        self.verdicts.append(verdict)

    def note(self, text: str) -> None:
        self._batch.note(f"{self._task}: {text}")

    def judged(self, attempt: Attempt, task: str = "") -> None:
        self._batch.judged(attempt, self._task)
