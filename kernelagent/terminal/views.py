"""What each command prints once its work is done."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from kernelagent.agent.options import Author, Target
from kernelagent.errors import UsageError
from kernelagent.runs import wording
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.record import Attempt, Run
from kernelagent.runs.result import Replay, result_of
from kernelagent.runs.store import BEST
from kernelagent.sandbox.verdict import Verdict
from kernelagent.terminal import batch_views
from kernelagent.terminal.screen import Part, Screen, print_json, status

if TYPE_CHECKING:
    from kernelagent.agent.doctor import Diagnosis
    from kernelagent.agent.export import Exported


def describe(screen: Screen, run: Run) -> None:
    endpoint = run.header.endpoint
    facts = {
        "Run": str(run.folder),
        "Task": f"{run.task.filename}, {run.settings.precision} precision, {run.settings.mode} mode",
        "Device": run.machine.name,
        "Baselines": wording.baselines(run.preparation),
        "Replies": f"{endpoint.model} at {endpoint.base_url}" if endpoint else "from files",
        "Budget": wording.budget(run.header.budget),
    }
    for label, value in facts.items():
        screen.line((f"{label:11}", "dim"), value)


def summary(screen: Screen, run: Run, target: Target, author: Author) -> None:
    headline, *details = wording.outcome(run)
    screen.line()
    screen.line((headline, "bold"))
    for line in details:
        screen.line(line)
    screen.line(f"{wording.STOPS[run.header.stop]} Spent: {wording.spent(run.usage)}.")
    if run.best:
        screen.line(f"The best candidate is {run.folder / BEST}")
    screen.line()
    screen.line("Next:")
    for purpose, command in _next_steps(run, target, author).items():
        screen.line("  ", (command, "cyan"), (f"  # {purpose}", "dim"))


def _next_steps(run: Run, target: Target, author: Author) -> dict[str, str]:
    steps, budget = {}, run.header.budget
    if run.best:
        steps["use it in your code"] = wording.command(
            "export", run.folder, "-o", f"{run.task.name}_fast.py", *target.flags
        )
    elif run.answered:
        steps["see what went wrong"] = wording.command("show", run.folder, run.answered[-1].id)
    steps["see every attempt in a browser"] = wording.command("report", run.folder)
    more = [] if author.replies else author.flags(run.header.endpoint)
    if not run.header.endpoint:
        more += ["--model", "MODEL"]
    if len(run.answered) >= budget.attempts:
        more += ["--attempts", len(run.answered) + 10]
    if run.header.stop == "cost":
        more += ["--max-cost", f"{2 * (run.usage.cost_usd or 0):.2g}"]
    if run.header.stop == "minutes":
        more += ["--max-minutes", f"{run.header.seconds // 30 + 1:.0f}"]
    return steps | {"search further": wording.command("resume", run.folder, *more, *target.flags)}


def after_demo(screen: Screen, task: Path) -> None:
    screen.line()
    screen.line(f"This task and the other bundled ones are in {task.parent}/. Edit one, set OPENAI_API_KEY, and try:")
    screen.line("  ", (wording.command("optimize", task, "--model", "MODEL"), "cyan"))


def overview(screen: Screen, run: Run) -> None:
    describe(screen, run)
    for note in run.preparation.notes:
        screen.line(("Note: ", "yellow"), note)
    screen.line()
    rows: list[list[Part]] = [["ID", "Goal", "Status", "Result"]]
    best = run.best
    for each in run.attempts:
        gist = wording.gist(each.result) if each.result else ""
        rows.append([each.id, wording.goal(each), status(wording.state(each)), (gist, "bold" if each is best else "")])
    screen.table(rows)
    summary(screen, run, Target(), Author())


def attempt(screen: Screen, attempt: Attempt) -> None:
    messages = attempt.request.messages if attempt.request else []
    sections = [(f"Prompt ({message.role})", message.content) for message in messages]
    if attempt.reply:
        sections += [("Reasoning", attempt.reply.reasoning), ("Reply", attempt.reply.text)]
    sections.append(("Code", attempt.code or ""))
    for title, judged in (("Feedback", attempt.verdict), ("Second check", attempt.recheck)):
        if judged:
            sections.append((f"{title} ({judged.status})", "\n".join([judged.message, *judged.notes])))
    screen.line((f"Attempt {attempt.id}, {wording.goal(attempt)}: ", "bold"), status(wording.state(attempt)))
    for title, body in sections:
        if body:
            screen.line()
            screen.line((f"=== {title} ===", "bold cyan"))
            screen.line(body.rstrip())


def verdict(screen: Screen, verdict: Verdict) -> None:
    times = f", {wording.gist(verdict)}" if verdict.status == "ok" else ""
    screen.line((verdict.candidate, "bold"), ": ", status(verdict.status), times)
    for detail in ([] if times else [verdict.message]) + verdict.notes:
        screen.line(textwrap.indent(detail.rstrip(), "    "))


def replay(screen: Screen, replay: Replay) -> None:
    rows: list[list[Part]] = [["ID", "Then", "", "", "Now", "", "", ""]]
    for then, now in zip(replay.recorded, replay.attempts, strict=True):
        mark = "changed" if now.candidate in replay.changed else ""
        rows.append([now.candidate, *_brief(then), *_brief(now), (mark, "bold red")])
    screen.table(rows)
    for note in dict.fromkeys(note for now in replay.attempts for note in now.notes):
        screen.line(("Note: ", "yellow"), note)
    unexpected = [now for now in replay.attempts if now.candidate in replay.changed or now.status == "harness_error"]
    for now in unexpected:
        verdict(screen, now)
    if replay.changed:
        screen.line((f"The status changed for {', '.join(replay.changed)}.", "bold"))
    elif not unexpected:
        screen.line(("No status changed.", "bold"))


def _brief(verdict: Verdict | None) -> list[Part]:
    if verdict and verdict.timing:
        return [status(verdict.status), wording.milliseconds(verdict.time_ms), f"{verdict.timing.speedup:.2f}x"]
    return [status(verdict.status) if verdict else "not judged", "", ""]


def listing(screen: Screen, runs: dict[Path, Run | Batch | UsageError]) -> None:
    if not runs:
        screen.line("There are no runs under ./runs. `kernelagent demo` makes one.")
        return
    rows: list[list[Part]] = [["Run", "Device", "Attempts", "Best"]]
    for path, run in runs.items():
        if isinstance(run, UsageError):
            rows.append([path.name, "", "", (str(run), "red")])
            continue
        if isinstance(run, Batch):
            rows.append([path.name, run.manifest.kind, *batch_views.listed(batch_result(run))])
            continue
        best = wording.gist(run.best.result) if run.best and run.best.result else "none correct"
        rows.append(
            [path.name, run.machine.kind, str(len(run.answered)), best + " (unfinished)" * (not run.header.stop)]
        )
    screen.table(rows)


def listing_as_json(errors: Screen, runs: dict[Path, Run | Batch | UsageError]) -> None:
    for run in runs.values():
        if isinstance(run, UsageError):
            errors.line(str(run))
        else:
            print_json(batch_result(run) if isinstance(run, Batch) else result_of(run))


def exported(screen: Screen, exported: "Exported") -> None:
    for warning in exported.warnings:
        screen.line(("Warning: ", "yellow"), warning)
    times = f": {wording.gist(exported.verdict)}" if exported.verdict else ""
    screen.line(f"Wrote attempt {exported.attempt} to {exported.path}{times}")


def diagnosis(screen: Screen, diagnosis: "Diagnosis") -> None:
    styles = {"ok": "green", "note": "yellow", "problem": "red"}
    rows: list[list[Part]] = [
        [each.subject, (each.state, styles[each.state]), each.detail] for each in diagnosis.findings
    ]
    screen.table([["Subject", "State", "Detail"], *rows])
    screen.line()
    screen.line(
        "Ready. `kernelagent demo` tries it all out." if diagnosis.ready else "Not ready: see the problems above."
    )
