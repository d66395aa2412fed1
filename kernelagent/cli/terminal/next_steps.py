"""The commands that a closing summary suggests. Each repeats the options that are not stored."""

from pathlib import Path

from kernelagent.agent.llm.offline.requests import REPLIES, REQUESTS, TEXTS
from kernelagent.agent.options import Author, Target
from kernelagent.cli.terminal.screen import Screen
from kernelagent.runs import wording
from kernelagent.runs.batch.result import BatchResult
from kernelagent.runs.batch.store import is_batch
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.runs.record import Run


def show(screen: Screen, steps: dict[str, str]) -> None:
    screen.line()
    screen.line("Next:")
    for purpose, command in steps.items():
        screen.line("  ", (command, "cyan"), (f"  # {purpose}", "dim"))


def how_to_answer(screen: Screen, folder: Path, endpoint: EndpointSettings | None) -> None:
    screen.line(f"For a batch API: send {folder / REQUESTS}, and put its result file into {folder / REPLIES}/.")
    if not (endpoint and endpoint.model):
        screen.line("    Its requests name no model, and an API needs one: resume with --offline --model NAME first.")
    screen.line(
        f"For a chat window: paste each {folder / TEXTS}/ID.txt, and save its reply as {folder / REPLIES}/ID.md."
    )


def asker_of(run: Run) -> Path:
    """The folder with its requests: its batch's, unless it was resumed on its own."""
    batch = run.folder.parent.parent
    return batch if is_batch(batch) and not (run.folder / REQUESTS).exists() else run.folder


def for_run(run: Run, target: Target, author: Author) -> dict[str, str]:
    tensors = [word for flag in target.lacks(run.preparation) for word in (flag, "FILE")]
    flags, steps = [*target.flags, *tensors], {}
    if run.header.stop == "waiting":
        return _waiting(asker_of(run), flags)
    if run.best:
        steps["use it in your code"] = wording.command("export", run.folder, "-o", f"{run.task.name}_fast.py", *flags)
    elif run.arrived:
        steps["see what went wrong"] = wording.command("show", run.folder, run.arrived[-1].id)
    steps["see every attempt in a browser"] = wording.command("report", run.folder)
    return steps | {"search further": wording.command("resume", run.folder, *_further(run, author), *flags)}


def _further(run: Run, author: Author) -> list[object]:
    header = run.header
    more = [] if author.replies else author.flags(header.endpoint)
    if not header.endpoint:
        more += ["--model", "MODEL"]
    if len(run.answered) >= header.budget.attempts or header.stop in ("floor", "stalled"):
        more += ["--attempts", max(len(run.answered), header.budget.attempts) + 10]
    if header.stop == "cost":
        more += ["--max-cost", f"{2 * (run.usage.cost_usd or 0):.2g}"]
    if header.stop == "minutes":
        more += ["--max-minutes", f"{header.seconds // 30 + 1:.0f}"]
    return more


def for_batch(result: BatchResult, endpoint: EndpointSettings | None, target: Target, author: Author) -> dict[str, str]:
    def resume(*more: object) -> str:
        return wording.command("resume", result.run, *more, *author.flags(endpoint), *target.flags)

    steps = {"see it in a browser": wording.command("report", result.run)}
    if result.stop == "waiting":
        return _waiting(result.run, target.flags) | steps
    if result.summary.overall.correct:
        steps["write the winners"] = wording.command("export", result.run, "-o", "fast", *target.flags)
    if result.stop in ("cost", "minutes"):
        steps["go on, with a larger N"] = resume(f"--max-{result.stop}", "N")
    elif not result.stop or any(task.state == "failed" for task in result.tasks):
        steps["finish it"] = resume()
    elif not any(task.run for task in result.tasks):
        steps["try them again, if the cause was not in their files"] = resume()
    elif result.dry_run:
        steps["optimize these tasks"] = resume("--model", "MODEL")
    return steps


def _waiting(folder: Path, flags: list[object]) -> dict[str, str]:
    return {"once replies have come": wording.command("resume", folder, "--replies", folder / REPLIES, *flags)}
