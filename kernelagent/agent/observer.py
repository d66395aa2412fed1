"""How the work tells a view what is happening."""

from kernelagent.runs.record import Attempt, Run


class Observer:
    """This one ignores everything. `stage` and `note` may be called from any thread."""

    def started(self, run: Run) -> None:
        """The run's folder exists. `run` is kept up to date from here on."""

    def stage(self, text: str) -> None:
        """What is being waited for."""

    def writing(self, id: str, characters: int) -> None:
        """A reply is arriving."""

    def note(self, text: str) -> None:
        """Something that the user should know. The same note may come many times."""

    def judged(self, attempt: Attempt) -> None:
        """The attempt has a new verdict, or its recheck."""
