"""What each command prints once its work is done."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from kernelagent.agent.llm.offline.requests import awaited
from kernelagent.agent.options import Author, Target
from kernelagent.cli.terminal import batch_views, figures, next_steps
from kernelagent.cli.terminal.screen import Part, Screen, status
from kernelagent.runs import wording
from kernelagent.runs.batch import wording as words
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.record import Attempt, Run
from kernelagent.runs.result import Replay
from kernelagent.runs.store import BEST
from kernelagent.schema.preparation import Machine, Preparation
from kernelagent.schema.verdict import Verdict

if TYPE_CHECKING:
    from kernelagent.agent.doctor import Diagnosis
    from kernelagent.agent.dry_run import DryRun
    from kernelagent.export.writing import Exported


def describe(screen: Screen, stored: Run | Batch) -> None:
    endpoint, terms = stored.header.endpoint, figures.terms(stored.header.settings)
    if isinstance(stored, Run):
        screen.facts({"Run": str(stored.folder), "Task": f"{stored.task.filename}, {terms}"})
        _measured(screen, stored.machine, stored.preparation)
        budget = wording.budget(stored.header.budget)
    else:
        count = len(stored.manifest.tasks) // stored.manifest.limits.samples
        screen.facts({"Batch": str(stored.folder), "Tasks": f"{count}, {terms}"})
        budget = "" if stored.manifest.dry_run else words.limits(stored.manifest)
    if budget:
        screen.facts({"Replies": endpoint.label if endpoint else "from files", "Budget": budget})
    screen.facts(figures.steering_facts(stored.header.steering))


def _measured(screen: Screen, machine: Machine, preparation: Preparation) -> None:
    screen.facts({"Device": machine.name, "Baselines": wording.baselines(preparation)})
    screen.facts(figures.profile_facts(preparation))


def dry_run(screen: Screen, result: "DryRun", *, with_requests: bool) -> None:
    for request in result.requests if with_requests else []:
        _sections(screen, [(f"Request {request.id} ({each.role})", each.content) for each in request.messages])
    screen.line()
    _measured(screen, result.machine, result.preparation)
    count = f"{len(result.requests)} request{'s' * (len(result.requests) != 1)}"
    characters = sum(len(message.content) for request in result.requests for message in request.messages)
    screen.line()
    screen.line(
        (f"{result.task} qualifies.", "bold"), f" The first round would send {count}, {characters:,} characters."
    )
    screen.line("Nothing was sent, and no run was stored.")


def summary(screen: Screen, run: Run | Batch, target: Target, author: Author) -> None:
    if isinstance(run, Batch):
        return batch_views.summary(screen, run, target, author)
    is_waiting = run.header.stop == "waiting"
    screen.line()
    if run.arrived or not is_waiting:
        _outcome(screen, run)
    screen.line(f"{wording.STOPS[run.header.stop]} Spent: {wording.spent(run.usage)}.")
    if run.best:
        screen.line(f"The best candidate is {run.folder / BEST}")
    if is_waiting:
        screen.line(("Pending: ", "bold"), ", ".join(awaited(run)))
        next_steps.how_to_answer(screen, next_steps.asker_of(run), run.header.endpoint)
    next_steps.show(screen, next_steps.for_run(run, target, author))


def _outcome(screen: Screen, run: Run) -> None:
    headline, *details = wording.outcome(run)
    screen.line(("So far: " * (run.header.stop == "waiting") + headline, "bold"))
    if best := run.best.result if run.best else None:
        figures.sizes(screen, best)
        details[1:1] = [*figures.floor_reached(run.preparation, best), *figures.memory(best)]
    for line in details:
        screen.line(line)


def after_demo(screen: Screen, task: Path) -> None:
    screen.line()
    screen.line(f"This task and the other bundled ones are in {task.parent}/. Edit one, set OPENAI_API_KEY, and try:")
    screen.line("  ", (wording.command("optimize", task, "--model", "MODEL"), "cyan"))


def attempts(screen: Screen, run: Run) -> None:
    best = run.best
    for note in dict.fromkeys([*run.preparation.notes, *(best.result.notes if best and best.result else [])]):
        screen.line(("Note: ", "yellow"), note)
    screen.line()
    rows: list[list[Part]] = [["ID", "Goal", "Status", "Result"]]
    for each in run.attempts:
        gist = figures.gist(each.result) if each.result else ""
        rows.append([each.id, _goal(each), status(wording.state(each)), (gist, "bold" if each is best else "")])
    screen.table(rows)


def attempt(screen: Screen, attempt: Attempt) -> None:
    messages = attempt.request.messages if attempt.request else []
    sections = [(f"Prompt ({message.role})", message.content) for message in messages]
    if attempt.reply:
        sections += [("Reasoning", attempt.reply.reasoning), ("Reply", attempt.reply.text)]
    sections.append(("Code", attempt.code or ""))
    for title, judged in (("Feedback", attempt.verdict), ("Second check", attempt.recheck)):
        if judged:
            sections.append((f"{title} ({judged.status})", "\n".join([judged.message, *judged.notes])))
    sections.append(("Variants", "\n".join(wording.sweep(attempt))))
    screen.line((f"Attempt {attempt.id}, {_goal(attempt)}: ", "bold"), status(wording.state(attempt)))
    if attempt.result:
        _details(screen, attempt.result)
    _sections(screen, sections)


def _goal(attempt: Attempt) -> str:
    return wording.goal(attempt) + f" ({wording.constants(attempt.constants)})" * bool(attempt.constants)


def _sections(screen: Screen, sections: list[tuple[str, str]]) -> None:
    for title, body in sections:
        if body:
            screen.line()
            screen.line((f"=== {title} ===", "bold cyan"))
            screen.line(body.rstrip())


def verdict(screen: Screen, verdict: Verdict) -> None:
    times = f", {wording.gist(verdict)}" if verdict.status == "ok" else ""
    screen.line((verdict.candidate, "bold"), ": ", status(verdict.status), times)
    _details(screen, verdict)
    for detail in ([] if times else [verdict.message]) + verdict.notes:
        screen.line(textwrap.indent(detail.rstrip(), "    "))


def _details(screen: Screen, verdict: Verdict) -> None:
    figures.sizes(screen, verdict, indent="    ")
    for line in (
        wording.surcharges(verdict)
        + wording.shortcomings(verdict)
        + (figures.memory(verdict) if verdict.extra_bytes else [])
    ):
        screen.line(f"    {line}")


def replay(screen: Screen, replay: Replay, run: Run) -> None:
    rows: list[list[Part]] = [["ID", "Goal", "Then", "", "", "Now", "", "", ""]]
    pairs = zip(replay.recorded, replay.verdicts, strict=True)
    for then, now in sorted(pairs, key=lambda pair: int(pair[1].candidate)):
        mark = "changed" if now.candidate in replay.changed else figures.slowdown(now)
        rows.append([now.candidate, _goal(run.attempt(now.candidate)), *_brief(then), *_brief(now), (mark, "bold red")])
    screen.table(rows)
    for note in dict.fromkeys(note for now in replay.verdicts for note in now.notes):
        screen.line(("Note: ", "yellow"), note)
    unexpected = [now for now in replay.verdicts if now.candidate in replay.changed or now.status == "harness_error"]
    for now in unexpected:
        verdict(screen, now)
    if replay.changed:
        screen.line((f"The status changed for {', '.join(replay.changed)}.", "bold"))
    elif not unexpected:
        screen.line(("No status changed.", "bold"))


def _brief(verdict: Verdict | None) -> list[Part]:
    if verdict and verdict.timing:
        return [status(verdict.status), wording.milliseconds(verdict.fastest_ms), f"{verdict.timing.speedup:.2f}x"]
    return [status(verdict.status) if verdict else "not judged", "", ""]


def exported(screen: Screen, exported: "Exported") -> None:
    for warning in exported.warnings:
        screen.line(("Warning: ", "yellow"), warning)
    times = f": {figures.gist(exported.verdict)}" if exported.verdict else ""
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
