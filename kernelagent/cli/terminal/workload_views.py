"""What the commands print of a whole workload."""

from kernelagent.agent.options import Author, Target
from kernelagent.cli.terminal import next_steps
from kernelagent.cli.terminal.screen import Screen
from kernelagent.runs import wording
from kernelagent.runs.batch import wording as batch_words
from kernelagent.runs.batch import workload_wording as words
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.batch.store import read_batch
from kernelagent.runs.batch.workload import Accelerated


def survey(screen: Screen, result: Accelerated) -> None:
    screen.facts({"Workload": f"{result.workload}, on {result.device}"})
    screen.line()
    screen.table([[*row] for row in words.setting_rows(result)])
    for note in result.notes:
        screen.line(("Note: ", "yellow"), note)
    summary(screen, result, Target(), Author())


def summary(screen: Screen, result: Accelerated, target: Target, author: Author) -> None:
    if result.blocks:
        screen.line()
        screen.table([[*row] for row in words.block_rows(result)])
    screen.line()
    screen.line((words.headline(result), "bold"))
    screen.facts(words.facts(result) | ({"Export": str(result.export)} if result.export else {}))
    if lines := result.how_to_call or ([] if result.blocks else result.baseline.lines):
        screen.line("To get that speed:")
        for line in lines:
            screen.line("    ", (line, "cyan"))
    if result.run:
        _next(screen, result, target, author)


def _next(screen: Screen, result: Accelerated, target: Target, author: Author) -> None:
    assert result.run
    batch = read_batch(result.run)
    endpoint = batch.manifest.endpoint
    screen.line(f"{batch_words.STOPS[result.stop]} Spent: {wording.spent(result.usage)}.")
    if result.stop == "waiting":
        next_steps.how_to_answer(screen, result.run, endpoint)
    steps = next_steps.for_batch(batch_result(batch), endpoint, target, author)
    steps.pop("write the winners", None)
    if result.stop == "done":
        more = ["--attempts", batch.manifest.limits.attempts + 12, *author.flags(endpoint), *target.flags]
        steps["search further"] = wording.command("resume", result.run, *more)
    next_steps.show(screen, steps)
